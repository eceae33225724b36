# After ReSum (arXiv 2509.13313): at 90% of the window a frozen model summarises, and the context restarts.
# It leaves out the paper's trained summariser and its prompt.
env: maze
mode: summary
belief_source: frozen
max_prompt_tokens: 4096
compact_at: 3686
