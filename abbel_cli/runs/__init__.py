"""Recipes, the run folder, its checkpoints and what watches them."""
