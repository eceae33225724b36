# Native tool calls: granite-4.0-350m looks up a number in SQLite, and learns to state it. Sized for a CPU.
env: shop.py:Shop
model: ibm-granite/granite-4.0-350m
mode: full
max_turns: 2
max_reply_tokens: 48
on_slip: end
lora_rank: 8
lr: 2e-4
steps: 5
tasks_per_step: 3
group_size: 4
test:
  episodes: 30
