"""The capture file format, and its conversion to and from JSON Lines."""
