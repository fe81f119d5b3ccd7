"""What we know of particular engines. Any other server is treated as a plain HTTP server."""
