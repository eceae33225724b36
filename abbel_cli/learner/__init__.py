"""From training samples to new weights: packing, attention, the output head, the optimizer and sharding."""
