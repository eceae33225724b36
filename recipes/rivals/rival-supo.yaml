# After SUPO (arXiv 2510.06727): the policy writes its own summary, and is trained on it.
# It leaves out the masking of unfinished episodes, and the limit on summaries.
env: maze
mode: summary
max_prompt_tokens: 4096
