"""What goes on which GPU, and when. Nothing here reads a clock, a file or a socket."""
