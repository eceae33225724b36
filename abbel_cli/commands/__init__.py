"""One file per subcommand: options in, one library call, Rich output."""
