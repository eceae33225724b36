# Our defaults against the paper's settings, where the belief has room for one move and the teacher keeps any.
extends: recall-terse
people: 6
turns: 4
question: first
filler: 0
moved_within: 1
teacher: careless
max_reply_tokens: 8
warm_start_steps: 40
lora_rank: 16
save_every: 100
test:
  episodes: 8 # The curves are those of training, whose tasks are always new.
study:
  seeds: [1, 2, 3, 4, 5]
  settings:
    grpo: {steps: 26, test: {episodes: 64}}
    paper: {steps: 20, tasks_per_step: 16, group_size: 2, kl_coef: 0.01, entropy_coef: 0.001}
