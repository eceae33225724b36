# Reconstructs the hidden solution. Upstream stores no result for it.
extends: colbench-abbel-reconstruction
reconstruct: reference
grader_weight: 2
grade_ceiling: -0.2
