# Five ways to manage context, after equal imitation of the teacher, at 1x and 10x the trained horizon.
extends: recall-terse
turns: 8
max_prompt_tokens: 56
max_reply_tokens: 20
warm_start_steps: 80
steps: 0
test:
  episodes: 50
study:
  seeds: [1, 2, 3]
  settings:
    full: {mode: full, max_prompt_tokens: 4096}
    window: {mode: window}
    window-256: {mode: window, max_prompt_tokens: 256}
    mask: {mode: mask}
    summary: {mode: summary}
    abbel: {mode: abbel}
  test_vary:
    turns: [8, 80]
