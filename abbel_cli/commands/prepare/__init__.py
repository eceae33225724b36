"""The subcommands of `abbel prepare-data`. Each module has a Typer function called `prepare`."""
