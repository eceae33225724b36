"""Reading PEFT LoRA adapters."""

import json
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from abbel_cli.errors import UserError
from abbel_cli.models.source import ADAPTER_CONFIG

_NOT_PLAIN = ("use_dora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern", "trainable_token_indices")


def adapter_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    except ValueError:
        raise UserError(f"{folder / ADAPTER_CONFIG} is half-written; save the adapter again.") from None
    if config.get("peft_type") != "LORA" or any(map(config.get, _NOT_PLAIN)) or config.get("bias", "none") != "none":
        raise UserError(f"{folder} is not a plain LoRA adapter; merge it into its base model first.")
    return config


def read_adapter(folder: Path) -> dict[str, tuple[Tensor, Tensor]]:
    """Each adapted module's A and B, with B scaled so that the module adds x @ A.T @ B.T."""
    config, tensors = adapter_config(folder), load_file(folder / "adapter_model.safetensors")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    modules = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
    if len(tensors) != 2 * len(modules):
        raise UserError(f"{folder} adapts more than linear layers; merge it into its base model first.")
    return {
        module.removeprefix("base_model.model."): (
            tensors[f"{module}.lora_A.weight"],
            tensors[f"{module}.lora_B.weight"] * scale,
        )
        for module in modules
    }
