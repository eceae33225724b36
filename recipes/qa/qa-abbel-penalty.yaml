# ABBEL with the length penalty of the paper's reported runs.
extends: qa-abbel
belief_penalty: 0.01
