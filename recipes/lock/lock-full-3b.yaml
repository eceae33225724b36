extends: lock-full
model: Qwen/Qwen2.5-3B-Instruct
