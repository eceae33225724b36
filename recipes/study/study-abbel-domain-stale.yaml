# Not part of `make study` by default: add it to STUDY to see what overlapped steps cost in learning.
extends: study-abbel-domain
staleness: 2
