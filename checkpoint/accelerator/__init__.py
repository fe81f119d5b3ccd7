"""Get the shim into a process, set its options, and ask it what it did."""
