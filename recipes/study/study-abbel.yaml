# The paper's comparison at a size for two CPU cores; `make study` runs it.
# The warm start stops at about half of the episodes won, so that GRPO has room to show what it does.
extends: demo
grader: none
warm_start_steps: 100
steps: 40
save_every: 20
tasks_per_step: 8
group_size: 4
lr: 5e-5

test:
  episodes: 200
  call_limit: paper
