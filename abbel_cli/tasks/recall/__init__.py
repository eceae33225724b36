"""Tasks that need memory and no download, at any horizon."""
