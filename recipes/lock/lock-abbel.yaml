# The paper's combination lock: ABBEL, with no belief grading. The other lock recipes extend this one.
# The paper trains all weights; where they do not fit, abbel chooses LoRA and its rate, and says so.
env: combolock
vocab: "0123456789"
length: 3
max_attempts: 12

model: Qwen/Qwen2.5-7B-Instruct
mode: abbel
warm_start_steps: 0
steps: 140
tasks_per_step: 16
group_size: 2
save_every: 20
max_reply_tokens: 512
call_limit: paper

test:
  vocab: qawsedrftgyhujik
  max_attempts: 16
  episodes: 128
