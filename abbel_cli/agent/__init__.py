"""The episode loop, memory modes, prompts and records. Imports without torch."""
