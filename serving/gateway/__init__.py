"""The HTTP endpoint: routing, limits, metrics and the live page."""
