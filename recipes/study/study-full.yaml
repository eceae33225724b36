extends: study-abbel
mode: full
