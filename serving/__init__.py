"""One endpoint for many models: the gateway, its scheduler, and the Ray cluster."""
