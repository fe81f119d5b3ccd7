"""Speak to the driver inside a process: its protocol, the two backends, and its results."""
