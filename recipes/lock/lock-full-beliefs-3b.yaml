extends: lock-full-beliefs
model: Qwen/Qwen2.5-3B-Instruct
