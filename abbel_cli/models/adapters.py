"""Reads PEFT LoRA adapters, and writes plain models that stock transformers and vLLM load."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import Conv1D, GenerationConfig, PreTrainedModel

from abbel_cli.models.layers import text_decoder
from abbel_cli.models.source import ADAPTER_CONFIG, ModelSource
from abbel_cli.util.errors import UserError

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
    """Returns each adapted module's A and B, with B scaled so that the module adds x @ A.T @ B.T."""
    config, tensors = adapter_config(folder), load_file(folder / "adapter_model.safetensors")
    scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
    modules = [name.removesuffix(".lora_A.weight") for name in tensors if name.endswith(".lora_A.weight")]
    if len(tensors) != 2 * len(modules):
        raise UserError(f"{folder} adapts more than linear layers; merge it into its base model first.")
    pairs = {name: (tensors[f"{name}.lora_A.weight"], tensors[f"{name}.lora_B.weight"] * scale) for name in modules}
    return {name.removeprefix("base_model.model."): pair for name, pair in pairs.items()}


def lora_layers(model: PreTrainedModel) -> dict[str, Any]:
    """Returns the layers that get an adapter: the text decoder's linear ones, so no experts and no vision tower."""
    linear = {module for module in text_decoder(model).modules() if isinstance(module, nn.Linear | Conv1D)}
    linear.discard(model.get_output_embeddings())
    return {name: module for name, module in model.named_modules() if module in linear}


def add_lora(model: PreTrainedModel, rank: int, alpha: float) -> Any:
    """Adapts a model in place, and returns the PEFT model around it."""
    from peft import LoraConfig, get_peft_model

    names = list(lora_layers(model))
    config = LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, target_modules=names)
    adapted = get_peft_model(model, config, autocast_adapter_dtype=False).eval()
    # peft shortens the names, and on loading would take a short one to mean the experts as well.
    config = adapted.peft_config["default"]
    config.target_modules, config.target_parameters, config.rank_pattern, config.alpha_pattern = names, None, {}, {}
    return adapted


def save_model(model: PreTrainedModel, folder: Path, state: dict[str, Tensor] | None = None) -> None:
    """Saves a model with only the special tokens of its generation config: it was trained without the rest."""
    old = model.generation_config
    ids = {name: getattr(old, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**ids)
    model.save_pretrained(folder, state_dict=state)
    if model.config.get_text_config() is not model.config:  # vLLM loads no vision wrapper without its processor.
        for file in Path(model.name_or_path).glob("*processor_config.json"):
            shutil.copyfile(file, folder / file.name)


def save_merged(base: ModelSource, adapter: Path | None, folder: Path, dtype: torch.dtype) -> None:
    """Saves the base with the adapter merged in. Each sum is taken in fp32, and rounded once."""
    model = base.load(dtype, torch.device("cpu")).requires_grad_(False)
    for name, (down, up) in read_adapter(adapter).items() if adapter else ():
        layer = model.get_submodule(name)
        weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
        weight.copy_(weight.float().addmm(up.float(), down.float()))
    save_model(model, folder)
