"""Learn a driver's pipe protocol, and check it against ours."""
