extends: study-abbel
grader: domain
