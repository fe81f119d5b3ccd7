"""The shim inside a process: getting it there, and the one channel to it."""
