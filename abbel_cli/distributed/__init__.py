"""Running as several processes, one for each GPU."""
