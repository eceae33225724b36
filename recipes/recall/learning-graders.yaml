# The graders against plain GRPO, on a longer form of learning-select, where the reward alone says little of each belief.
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
  episodes: 8
study:
  seeds: [1, 2, 3, 4, 5]
  settings:
    grpo: {steps: 24, test: {episodes: 64}}
    likelihood: {steps: 12, grader: likelihood}
    reconstruction: {steps: 8, grader: reconstruction}
