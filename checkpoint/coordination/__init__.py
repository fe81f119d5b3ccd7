"""How clients keep out of each other's way, and clean up after one that dies."""
