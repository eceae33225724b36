env: combolock
vocab: '01234'
length: 2
max_attempts: 4
model: @HERE@/model
revision: null
engine: auto
tensor_parallel: null
precision: fp32
compile: false
seed: 0
temperature: 1.0
template_date: '2026-01-01'
thinking: null
template_arguments: {}
mode: abbel
max_reply_tokens: 6
max_prompt_tokens: null
tool_format: auto
call_limit: paper
max_calls: null
max_observation_tokens: null
on_slip: retry
keep_reasoning: true
reasoning_budget: null
belief_every: 1
belief_source: policy
belief_model: null
max_belief_tokens: null
prompts:
  system: Lock
  first_action: 'first:01234

    second:01234

    Guess'
  action: '{belief}

    Guess'
  belief: '{belief}

    {recent}'
  exchange: '{observation}'
  passive: 'What you observed:

    {observation}'
  masked: (An earlier observation, now hidden.)
  no_belief: 'first:01234

    second:01234'
  chat_first: '{task}


    {observation}


    {hint}


    Think briefly inside <think></think>, then act. {action_format}'
  chat_action: '{observation}

    Guess'
  chat_belief: '{observation}'
  belief_rules: Keep everything learned so far that matters for the task, as concisely as you can. State what you know; leave
    out plans and future actions.
  mem1_first: '{task}


    {hint}


    Earlier turns will be hidden from you. First write a cumulative summary of all that you have learned, and your reasoning,
    inside <{memory_tag}></{memory_tag}>. Then act. {action_format}'
  mem1_next: '<information>{observation}</information>


    {hint}'
  retry: Again
  no_action: Invalid
  memory_tag: memory
  tags: false
wandb: false
wandb_project: abbel
steps: 2
tasks_per_step: 1
group_size: 2
lr: 0.01
lora_rank: 2
kl_coef: 0.01
entropy_coef: 0.01
weight_decay: 0.01
max_grad_norm: 1.0
staleness: 0
micro_batch_tokens: null
advantage: grpo
loss: clipped
loss_mean: tokens
refill_ties: 0
discount: null
updates_per_step: 1
lr_schedule: constant
warmup_steps: 0
lora_alpha: null
warm_start_steps: 3
warm_start_from: null
warm_start_episodes: 4
warm_start_lr: 0.001
grader: domain
grader_weight: null
pair_scaling: std
grade_floor: null
grade_ceiling: null
grade_cutoff: null
invalid_grade: null
belief_penalty: 0.0
save_every: 23
keep_checkpoints: null
keep_optimizer: latest
eval_every: null
eval_episodes: 128
on_checkpoint: null
on_checkpoint_timeout: 3600.0
parser_model: none
parser_url: null
parser_key_env: null
reconstruct: observation
grade_divisor: 64
pair_penalty_above: 200
pair_penalty_cap: 70
pair_penalty_tie: 20
keep_turns: null
compact_at: null
keep_observations: null
test:
  episodes: '240'
