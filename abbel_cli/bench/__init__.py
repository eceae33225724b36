"""Timing training steps on a seeded stand-in for real episodes."""
