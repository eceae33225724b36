"""Checks of this machine, and of an environment."""
