"""The step loop and its parts: advantages, packing, loss and the learner."""
