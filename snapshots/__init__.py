"""The store on disk, and saving and starting whole process trees with CRIU."""
