# Full context.
extends: qa-abbel
mode: full
max_prompt_tokens: 16384
