# How fast does each way of training learn to select? The belief has room for one move, and the teacher keeps any.
# Each setting trains for about as long as it takes to tell; see docs/results.md.
extends: recall-terse
people: 6
turns: 6
question: first
filler: 0
moved_within: 1
teacher: careless
max_reply_tokens: 8
warm_start_steps: 40
lora_rank: 16
lr: 1e-3
save_every: 100
test:
  episodes: 8 # The curves are those of training, whose tasks are always new.
study:
  seeds: [1, 2, 3, 4, 5]
  settings:
    grpo: {steps: 24, test: {episodes: 64}}
    likelihood: {steps: 12, grader: likelihood}
    reconstruction: {steps: 12, grader: reconstruction}
    paper: {steps: 20, tasks_per_step: 16, group_size: 2, kl_coef: 0.01, entropy_coef: 0.001}
