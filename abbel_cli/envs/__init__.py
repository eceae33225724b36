"""The environment interface, its registry and the built-in environments. Imports without torch."""
