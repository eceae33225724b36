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
lora_rank: 16
steps: 30
save_every: 30
tasks_per_step: 8
group_size: 8
lr: 3e-4
test:
  episodes: 100
study:
  settings:
    window: {mode: window, teacher: exact} # It has nothing to choose, so it is shown the right answers.
    belief: {mode: abbel}
  test_vary:
    turns: [4, 40]
