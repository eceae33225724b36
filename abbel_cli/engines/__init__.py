"""Messages in, text out: vLLM, embedded transformers and OpenAI-compatible HTTP."""
