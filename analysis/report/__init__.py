"""Sentences, tables, charts and the HTML page for the cycles in a capture."""
