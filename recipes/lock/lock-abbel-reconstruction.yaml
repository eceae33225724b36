# ABBEL with the reconstruction grader, as upstream launched it on observations alone.
# Its lock script's own default is `reconstruct: all`. Upstream also clips grades at -0.9, but our observations are
# shorter, so that every grade would lie above that and every pair would tie.
extends: lock-abbel
grader: reconstruction
reconstruct: observation
grader_weight: 5
grade_floor: -5
grade_cutoff: -1.4
invalid_grade: -5
