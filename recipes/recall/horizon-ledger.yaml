# The comparison of horizon-whereabouts, on a task where the belief must also do sums.
extends: horizon-whereabouts
env: ledger
accounts: 2
max_reply_tokens: 12
warm_start_steps: 120
prompts:
  no_belief: "A:0\nB:0"
