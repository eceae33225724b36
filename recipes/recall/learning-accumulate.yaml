# Both comparisons where the belief must take in every move, and the teacher misses half of them.
extends: learning-select
people: 2
question: last
teacher: inattentive
max_reply_tokens: 12
warm_start_steps: 60
study:
  settings:
    grpo: {steps: 16}
    paper: {steps: 16}
    likelihood: {steps: 16, grader: likelihood}
    reconstruction: {steps: 12, grader: reconstruction}
