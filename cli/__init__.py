"""The command line. The modules here are what its commands share."""
