# Runs lm-eval on each checkpoint, on a GPU that training does not use.
extends: lock-abbel-domain
on_checkpoint: >-
  lm-eval --model hf --model_args pretrained={model} --tasks gsm8k --device cuda:1 --batch_size auto
  --output_path {run}/lm-eval/step_{step}
