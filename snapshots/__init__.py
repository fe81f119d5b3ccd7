"""Saving and starting whole process trees with CRIU."""
