env: combolock
vocab: '01234'
length: 2
max_attempts: 4
model: '@HERE@/model'
revision: null
engine: auto
tensor_parallel: null
precision: fp32
seed: 0
temperature: 1.0
mode: abbel
max_reply_tokens: 6
max_prompt_tokens: null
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
  no_belief: 'first:01234

    second:01234'
  chat_action: '{observation}

    Guess'
  chat_belief: '{observation}'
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
reconstruct: observation
grade_divisor: 64
parser_model: none
parser_url: null
parser_key_env: null
belief_penalty: 0.0
pair_penalty_above: 200
pair_penalty_cap: 70
pair_penalty_tie: 20
save_every: 20
keep_checkpoints: null
keep_optimizer: latest
eval_every: null
eval_episodes: 128
on_checkpoint: null
on_checkpoint_timeout: 3600.0
test:
  episodes: '240'
