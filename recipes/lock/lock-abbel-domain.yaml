# ABBEL with the domain grader. The frozen starting model parses the beliefs.
extends: lock-abbel
grader: domain
grader_weight: 2
invalid_grade: 0
