# Full context.
extends: lock-abbel
mode: full
