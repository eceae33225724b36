# Full context with beliefs.
extends: lock-abbel
mode: full-beliefs
