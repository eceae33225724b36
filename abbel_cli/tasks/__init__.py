"""The built-in environments, each with its data code. Imports without torch."""
