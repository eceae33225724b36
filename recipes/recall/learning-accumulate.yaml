# The same comparison where the belief must take in every move, and the teacher misses half of them.
extends: learning-select
people: 2
turns: 4
question: last
teacher: inattentive
max_reply_tokens: 12
warm_start_steps: 60
lr: 3e-4
study:
  settings:
    grpo: {steps: 16}
    likelihood: {steps: 16}
    reconstruction: {steps: 12}
    paper: {steps: 16}
