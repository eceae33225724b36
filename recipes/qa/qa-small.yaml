# The whole QA pipeline at a size for a laptop's CPU. It shows that the parts work; it is too short to learn much.
env: qa
objectives: 2
max_turns: 3
topk: 1

model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
warm_start_steps: 40
warm_start_episodes: 1
warm_start_lr: 0.002
steps: 2
tasks_per_step: 2
max_reply_tokens: 48
max_observation_tokens: 128

# A model this small learns the format from the warm start, so the instructions are cut.
prompts:
  system: Search, then answer.
  first_action: "{task}"
  action: "{task}\n\nBelief:\n{belief}\n\n{hint}"
  belief: "{task}\n\nBelief:\n{belief}\n\n{recent}\n\nUpdate the belief."

test:
  temperature: 0
  objectives: [1, 2]
  episodes: 4
