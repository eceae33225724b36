"""Passage search: indexes, the server and its client."""
