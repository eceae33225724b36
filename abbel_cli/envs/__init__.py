"""The environment interface and its registry. Imports without torch."""
