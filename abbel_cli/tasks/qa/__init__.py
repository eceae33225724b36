"""Multi-objective question answering."""
