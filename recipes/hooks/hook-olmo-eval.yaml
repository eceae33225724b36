# Launches olmo-eval on Beaker for each checkpoint. Set your own tasks (-t), cluster (-c), workspace (-w)
# and budget (-B), and put --out on storage that the cluster mounts.
extends: lock-abbel-domain
on_checkpoint: >-
  olmo-eval beaker launch -m {model} -n {name} -t gsm8k -c h100 -w YOUR/WORKSPACE -B YOUR/BUDGET
  --priority high --no-follow -y
