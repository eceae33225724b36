"""Belief graders, and the sampling of second beliefs while episodes play."""
