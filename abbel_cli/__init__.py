"""Train and evaluate LLM agents that act from a short written belief."""
