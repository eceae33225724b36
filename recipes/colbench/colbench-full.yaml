# Full context.
extends: colbench-abbel
mode: full
max_prompt_tokens: 16384
