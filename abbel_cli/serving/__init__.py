"""`abbel serve`: an OpenAI-compatible endpoint that gives any agent a memory."""
