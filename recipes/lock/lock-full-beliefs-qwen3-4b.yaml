extends: lock-full-beliefs
model: Qwen/Qwen3-4B
reasoning_budget: 384 # Ours: it leaves 128 of the 512 tokens for the answer.
