"""Studies: several settings, trained on several seeds and compared on the same tasks."""
