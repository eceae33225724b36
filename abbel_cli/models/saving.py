"""Writing plain models, which stock transformers and vLLM load."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from abbel_cli.models.adapters import read_adapter
from abbel_cli.models.source import ModelSource


def save_model(model: PreTrainedModel, folder: Path, state: dict[str, Tensor] | None = None) -> None:
    """Only the special tokens of the generation config are kept: the model was trained without the rest."""
    old = model.generation_config
    ids = {name: getattr(old, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**ids)
    model.save_pretrained(folder, state_dict=state)


def save_merged(base: ModelSource, adapter: Path | None, folder: Path, dtype: torch.dtype) -> None:
    """Each sum is taken in fp32, and rounded once."""
    model = base.load(dtype, torch.device("cpu")).requires_grad_(False)
    for name, (down, up) in read_adapter(adapter).items() if adapter else ():
        weight = model.get_submodule(name).weight
        weight.copy_(weight.float().addmm(up.float(), down.float()))
    save_model(model, folder)
