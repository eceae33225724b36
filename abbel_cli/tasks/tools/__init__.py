"""An environment made of a dataset, tools that are plain functions, and weighted rewards."""
