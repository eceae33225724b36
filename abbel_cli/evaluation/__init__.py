"""Evaluation of models and checkpoints, and the metrics drawn from episodes."""
