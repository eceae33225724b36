# A two-digit lock that SmolLM2-135M learns on two CPU cores in minutes.
env: combolock
vocab: "01234"
length: 2
max_attempts: 4

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 0
max_reply_tokens: 24
call_limit: paper

warm_start_steps: 175
warm_start_episodes: 4
steps: 46
save_every: 23
lr: 3e-5
grader: domain
# With neither term, there is no reference pass, and tied groups are skipped.
kl_coef: 0
entropy_coef: 0

# A model this small learns from the warm start, not from instructions, so every token that is not data is cut.
# The first belief is written out, so change it if you change the lock.
prompts:
  tags: false
  system: "Lock"
  no_belief: "first:01234\nsecond:01234"
  first_action: "first:01234\nsecond:01234\nGuess"
  action: "{belief}\nGuess"
  belief: "{belief}\n{recent}"
  exchange: "{observation}"
  chat_action: "{observation}\nGuess"
  chat_belief: "{observation}"
  retry: "Again"
  no_action: "Invalid"

test:
  episodes: 240
