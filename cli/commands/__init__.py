"""One module for each command: parse the arguments, call the library, and print."""
