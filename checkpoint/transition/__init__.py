"""The one runner of state changes: it holds processes, takes steps, and undoes its own."""
