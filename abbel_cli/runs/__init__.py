"""The run folder, its checkpoints and what watches them."""
