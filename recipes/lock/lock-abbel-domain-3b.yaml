extends: lock-abbel-domain
model: Qwen/Qwen2.5-3B-Instruct
