"""Say why a cycle took as long as it did."""
