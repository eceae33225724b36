extends: lock-abbel
model: Qwen/Qwen2.5-3B-Instruct
