# The paper's ColBench: ABBEL, with no belief grading. The other ColBench recipes extend this one.
# Serve the simulator on GPUs of its own, with `vllm serve google/gemma-3-27b-it`, or pass another --simulator-url.
env: colbench
simulator_model: google/gemma-3-27b-it
simulator_url: http://localhost:8000/v1
max_turns: 10

model: Qwen/Qwen2.5-7B-Instruct
mode: abbel
warm_start_steps: 0
steps: 100
tasks_per_step: 16
group_size: 2
save_every: 50
max_reply_tokens: 1000
max_prompt_tokens: 4096
on_slip: end
call_limit: paper

# The paper chose between its checkpoints on the test tasks. Here, tasks held out of training do that.
eval_every: 50
eval_episodes: 256

test:
  episodes: 1024
