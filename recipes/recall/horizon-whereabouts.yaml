# Five ways to manage context, after equal imitation of the teacher, at 1x and 10x the trained horizon.
extends: recall-terse
turns: 8
max_prompt_tokens: 56
max_reply_tokens: 20
warm_start_steps: 80
steps: 0
test:
  episodes: 40
study:
  seeds: [1, 2, 3]
  settings:
    abbel: {mode: abbel}
    summary: {mode: summary}
    window: {mode: window}
    full: {mode: full, max_prompt_tokens: 8192}
    # These would be trained on the very prompts of one above, so they share its weights. Passive observations need no
    # placeholder, and 256 tokens hold a whole training episode.
    mask: {mode: window, test: {mode: mask}}
    window-256: {mode: full, max_prompt_tokens: 8192, test: {mode: window, max_prompt_tokens: 256}}
  test_vary:
    turns: [8, 80]
