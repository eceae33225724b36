"""The algorithm: the loop, rollouts, advantages, losses and the warm start."""
