extends: lock-full
model: Qwen/Qwen2.5-14B-Instruct
tasks_per_step: 18
max_prompt_tokens: 8096
steps: 100
