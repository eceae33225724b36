# What the recall recipes share. A model this small learns from its warm start and not from instructions, so every
# token that is not data is cut.
env: whereabouts
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 0
compile: false
warm_start_episodes: 4
prompts:
  tags: false
  system: "Track"
  no_belief: "none"
  first_action: "{task}\n{hint}"
  action: "{belief}\n\n{recent}\n\n{hint}"
  belief: "{task}\n{belief}\n{recent}"
  exchange: "{observation}"
  passive: "{observation}"
  masked: "?"
  chat_first: "{observation}\n{hint}"
  chat_action: "{observation}\n{hint}"
  retry: "Again"
  no_action: "Invalid"
