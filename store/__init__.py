"""The store: its format, its folder, pins, collecting, and remotes."""
