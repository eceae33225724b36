"""Tuning that serves CPUs alone."""
