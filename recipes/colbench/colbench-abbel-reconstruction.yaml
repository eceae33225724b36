# ABBEL with the grader that the paper reports: the log-probability of the user's answer, given the new belief.
extends: colbench-abbel
grader: reconstruction
reconstruct: observation
grader_weight: 5
pair_scaling: none
grade_divisor: 64
grade_floor: -5
grade_ceiling: -0.9
grade_cutoff: -1.4
invalid_grade: -5

# The length penalty was off in the reported runs. Upstream's 0.01 a token is 0.01 / grader_weight here.
belief_penalty: 0
pair_penalty_above: 400
pair_penalty_cap: null
pair_penalty_tie: 0
