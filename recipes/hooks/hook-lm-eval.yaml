# Runs lm-eval on each checkpoint, on a GPU that training does not use.
# For a LoRA run, use --model_args pretrained=BASE,peft={checkpoint}.
extends: lock-abbel-domain
on_checkpoint: >-
  lm-eval --model hf --model_args pretrained={checkpoint} --tasks gsm8k --device cuda:1
  --output_path {run}/lm-eval/step_{step}
