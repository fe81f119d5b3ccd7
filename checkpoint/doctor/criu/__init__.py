"""What would stop CRIU from dumping a tree of processes. The rules are those of CRIU 4.2."""
