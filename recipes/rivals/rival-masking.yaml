# Observation masking (arXiv 2508.21433): every reply stays, and observations older than ten turns are hidden.
# It leaves out the paper's coding agent.
env: maze
mode: mask
keep_observations: 10
max_prompt_tokens: 8192
