# The paper's comparison at a size for two CPU cores; `make study` runs it.
# The warm start is stopped early, so that GRPO has room to show what it does.
extends: demo
grader: none
warm_start_steps: 130
steps: 30
save_every: 10
