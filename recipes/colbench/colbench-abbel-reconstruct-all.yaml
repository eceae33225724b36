# Reconstructs the previous belief, the question and the answer. Upstream stores no result for it.
extends: colbench-abbel-reconstruction
reconstruct: all
grader_weight: 1
grade_ceiling: -0.8
