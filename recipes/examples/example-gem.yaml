# A gem-llm game with graded beliefs, sized for a CPU. For another game, change `game`.
env: gym
game: game:GuessTheNumber-v0-easy
mode: abbel
grader: reconstruction

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
lr: 1e-3
steps: 10
tasks_per_step: 2
group_size: 8
kl_coef: 0
max_reply_tokens: 24
on_slip: end

# With a larger model, delete these and raise max_reply_tokens: the default prompts ask for reasoning.
prompts:
  system: "{task}"
  first_action: "{hint} Write it like this: <action>5</action>"
  action: "{belief}\n\n{hint} Write it like this: <action>5</action>"
  belief: "{belief}\n\n{recent}\n\nWrite <belief>what you observed</belief>"

test:
  episodes: 32
