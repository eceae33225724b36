# ABBEL with the reconstruction grader, as upstream launched it on observations alone.
# Its lock script's own default is `reconstruct: all` with `grade_ceiling: -0.8`.
extends: lock-abbel
grader: reconstruction
reconstruct: observation
grader_weight: 5
grade_floor: -5
grade_ceiling: -0.9
grade_cutoff: -1.4
invalid_grade: -5
