# MEM1, trained alike.
extends: qa-abbel
mode: mem1
