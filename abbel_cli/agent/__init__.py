"""The episode loop and the memory modes. Imports without torch."""
