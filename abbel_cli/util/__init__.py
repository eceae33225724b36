"""Files, asyncio, errors and readers of tables. Nothing here knows of agents."""
