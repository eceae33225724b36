"""Dataset readers and preparation."""
