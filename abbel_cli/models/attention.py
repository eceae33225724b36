"""Lets abbel decide which tokens attend to which, inside a stock transformers model.

The model gets one flat row of tokens, with their positions and a `Layout`. That is exact only where attention is
the one thing that mixes tokens, and is plain, causal and global. Other architectures take the plain paths.
"""

from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

PACKABLE = frozenset({"llama", "qwen2", "qwen3", "mistral", "glm", "glm4"})
_STATIC_ROPE = frozenset({"default", "linear", "llama3", "yarn"})
_LONGEST_FOR_MATMUL = 2048


class Layout(Protocol):
    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        """N tokens, H query heads, K key heads of width D. Returns [N, H, D]."""
        ...


def is_packable(config: PreTrainedConfig) -> bool:
    if config.model_type not in PACKABLE or config.rope_parameters["rope_type"] not in _STATIC_ROPE:
        return False
    if kinds := getattr(config, "layer_types", None):
        return set(kinds) == {"full_attention"}
    return getattr(config, "sliding_window", None) is None


def use_layouts(model: PreTrainedModel) -> None:
    model.set_attn_implementation("abbel")


def hidden_states(model: PreTrainedModel, ids_N: Tensor, positions_N: Tensor, layout: Layout) -> Tensor:
    """The last layer's states, [N, hidden]."""
    output = model.model(input_ids=ids_N[None], position_ids=positions_N[None], use_cache=False, layout=layout)
    return output.last_hidden_state[0]


def _attention(
    layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    return layout.attend(layer, query.squeeze(0), key.squeeze(0), value.squeeze(0), scaling)[None], None


AttentionInterface.register("abbel", _attention)


def suits_matmul(layer: nn.Module, query: Tensor) -> bool:
    """On a CPU, two matrix products beat the fused kernel several times over, but round scores to their dtype.

    Biased keys make scores too large for bf16 to hold, so those keep the fused kernel.
    """
    return query.is_cpu and (query.dtype == torch.float32 or layer.k_proj.bias is None)  # type: ignore[union-attr]


def masked_attention(
    layer: nn.Module, query_BHQD: Tensor, key_BKLD: Tensor, value_BKLD: Tensor, bias_BQL: Tensor, scale: float
) -> Tensor:
    """Grouped-query attention under an additive mask. Returns [B, H, Q, D]."""
    batch, key_heads, length, width = key_BKLD.shape
    if length > _LONGEST_FOR_MATMUL or not suits_matmul(layer, query_BHQD):
        bias = bias_BQL[:, None]
        return F.scaled_dot_product_attention(query_BHQD, key_BKLD, value_BKLD, bias, scale=scale, enable_gqa=True)
    grouped = (query_BHQD * scale).reshape(batch, key_heads, -1, width)
    scores = (grouped @ key_BKLD.mT).unflatten(2, (-1, bias_BQL.shape[1])) + bias_BQL[:, None, None]
    return (scores.softmax(-1).flatten(2, 3) @ value_BKLD).view(query_BHQD.shape)


def as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
