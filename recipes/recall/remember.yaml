# The belief has room for one move, and the teacher keeps one at random: only the reward says which matters.
extends: recall-terse
people: 6
turns: 4
question: first
filler: 0
moved_within: 1
teacher: careless
max_prompt_tokens: 48
max_reply_tokens: 8
warm_start_steps: 40
steps: 40
save_every: 40
tasks_per_step: 8
group_size: 8
lr: 2e-5
test:
  episodes: 100
study:
  vary:
    mode: [window, abbel]
  test_vary:
    turns: [4, 40]
