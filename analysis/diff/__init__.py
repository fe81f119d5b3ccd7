"""Compare captures, or two cycles of one."""
