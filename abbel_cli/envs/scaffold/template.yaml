# Sized for a CPU. `abbel train template.yaml --help` lists every setting.
env: template.py:TemplateEnv
highest: 9
guesses: 3

model: HuggingFaceTB/SmolLM2-135M-Instruct
mode: abbel
lora_rank: 8
lr: 1e-4
warm_start_steps: 20
warm_start_episodes: 2
steps: 10
tasks_per_step: 4
group_size: 4
max_reply_tokens: 24

# With a larger model, delete these and raise max_reply_tokens: the default prompts ask for reasoning.
prompts:
  first_action: "{task}\n\n{hint}\n\n{action_format}"
  action: "{task}\n\nYou know: {belief}\n\n{recent}\n\n{hint}\n\n{action_format}"
  belief: "{task}\n\nYou knew: {belief}\n\n{recent}\n\nWrite <belief>what you know</belief>."

test:
  episodes: 32
