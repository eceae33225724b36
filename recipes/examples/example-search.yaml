env: search.py:Search
max_turns: 2
tool_format: tags # The prompts and the format reward expect them.
model: HuggingFaceTB/SmolLM2-135M-Instruct
lora_rank: 8
lr: 1e-3
steps: 12
tasks_per_step: 2
group_size: 8
kl_coef: 0
max_reply_tokens: 24
on_slip: end
prompts: # Shorter than the defaults, which ask for reasoning.
  first_action: "Write <search>{task}</search>"
  action: "{belief}\n\n{task} Write <answer>one word</answer>"
  belief: "{recent}\n\nWrite <belief>what you observed</belief>"
test:
  episodes: 32
