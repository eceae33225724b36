# Launches olmo-eval on Beaker for each checkpoint. Set your own tasks (-t), cluster (-c), workspace (-w)
# and budget (-B), and put --out on storage that the cluster mounts.
extends: lock-abbel-domain
on_checkpoint: >-
  olmo-eval beaker launch -m {checkpoint} -n {name} -t gsm8k -c h100 -w YOUR/WORKSPACE -B YOUR/BUDGET
  --priority high -y
