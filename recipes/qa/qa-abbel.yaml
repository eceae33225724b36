# The paper's multi-objective QA: ABBEL with no length penalty. The other QA recipes extend this one.
# Pass --data (from `abbel prepare-data qa`) and --retriever-url; the paper searched wiki-18 with e5-base-v2.
# It trains all weights, with seeds 1, 2 and 3; where they do not fit, abbel chooses LoRA and its rate, and says so.
env: qa
objectives: 2
topk: 3

model: Qwen/Qwen2.5-7B-Instruct
mode: abbel
warm_start_steps: 0
steps: 260
tasks_per_step: 16
group_size: 2
save_every: 20
max_reply_tokens: 1000
max_observation_tokens: 1000
max_prompt_tokens: 4096
on_slip: end
call_limit: paper

test:
  objectives: [1, 2, 4, 8, 16]
  temperature: 0.01
  episodes: 3200 # Nearly all of the tasks at 16 objectives, so that none repeats.
