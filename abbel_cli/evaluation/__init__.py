"""Evaluation of models and checkpoints."""
