"""The typed settings schema, and the recipes that fill it."""
