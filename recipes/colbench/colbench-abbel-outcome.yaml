# Grades a belief by the pass rate of code written from it at once.
extends: colbench-abbel
grader: outcome
grader_weight: 1
pair_scaling: none
invalid_grade: 0
