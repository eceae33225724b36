"""Finding and loading models, and what they need of the machine."""
