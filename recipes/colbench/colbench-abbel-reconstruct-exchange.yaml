# Reconstructs the question and the answer. Upstream records no launch, so the constants are the reported grader's.
extends: colbench-abbel-reconstruction
reconstruct: action-observation
