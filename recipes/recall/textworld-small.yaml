# Imitates the gold paths of one TextWorldExpress game on a CPU, and is scored on its test fold.
env: textworld
game: simonsays
game_params: gameLength=3,numDistractors=2
max_turns: 3
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 16
compile: false
max_reply_tokens: 40
warm_start_steps: 20
warm_start_episodes: 2
steps: 0
prompts:
  tags: false
test:
  episodes: 24
study:
  vary:
    mode: [abbel, window]
