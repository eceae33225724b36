"""LongRoPE, whose frequencies change with the length of a pass, held to one set for a whole job, as vLLM holds it."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel


def short_rope_limit(config: PreTrainedConfig) -> int | None:
    """Returns the longest sequence that gets LongRoPE's short factors; None for any other RoPE."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def hold_rope(model: PreTrainedModel, context: int) -> None:
    """Gives every pass the frequencies of a sequence of `context` tokens."""
    if limit := short_rope_limit(model.config):
        for module in model.modules():
            if getattr(module, "rope_type", None) == "longrope":
                module.forward = partial(_rotation, module, limit if context > limit else 0)


def _rotation(module: nn.Module, reach: int, hidden: Tensor, position_ids: Tensor, **options: Any) -> Any:
    cos, sin = type(module).forward(module, hidden, F.pad(position_ids, (0, 1), value=reach), **options)
    return cos[:, :-1], sin[:, :-1]
