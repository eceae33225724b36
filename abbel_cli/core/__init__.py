"""Records, settings, metrics and the protocols between stages. Imports without torch."""
