# A gem-llm game with graded beliefs, sized for a CPU. For another game, change `game`.
env: gym
game: game:GuessTheNumber-v0-easy
mode: abbel
grader: likelihood

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
lr: 1e-3
steps: 10
tasks_per_step: 2
group_size: 8
max_reply_tokens: 32
on_slip: end

# With a larger model, delete these and raise max_reply_tokens: the default prompts ask for reasoning.
prompts:
  tags: false
  system: "{task}"
  first_action: "{hint} Reply with the number only. Example: 5"
  action: "{belief}\n\n{hint} Reply with the number only. Example: 5"
  belief: "{belief}\n\n{recent}\n\nCopy the sentence that you observed."

test:
  episodes: 32
