"""What decides which tokens attend to which, and the attention that such layouts share."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LONGEST_FOR_MATMUL = 2048


class Layout(Protocol):
    def attend(self, layer: nn.Module, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor, scale: float) -> Tensor:
        """Attends with N tokens, H query heads and K key heads of width D. Returns [N, H, D]."""
        ...


def suits_matmul(layer: nn.Module, query: Tensor) -> bool:
    """Returns whether two matrix products, which beat the fused kernel on a CPU, can hold the scores in their dtype.

    Biased keys make scores too large for bf16 to hold, so those keep the fused kernel.
    """
    return query.is_cpu and (query.dtype == torch.float32 or layer.k_proj.bias is None)  # type: ignore[union-attr]


def masked_attention(
    layer: nn.Module, query_BHQD: Tensor, key_BKLD: Tensor, value_BKLD: Tensor, bias_BQL: Tensor, scale: float
) -> Tensor:
    """Computes grouped-query attention under an additive mask. Returns [B, H, Q, D]."""
    batch, key_heads, length, width = key_BKLD.shape
    if length > _LONGEST_FOR_MATMUL or not suits_matmul(layer, query_BHQD):
        bias = bias_BQL[:, None]
        return F.scaled_dot_product_attention(query_BHQD, key_BKLD, value_BKLD, bias, scale=scale, enable_gqa=True)
    grouped = (query_BHQD * scale).reshape(batch, key_heads, -1, width)
    scores = grouped @ key_BKLD.mT
    scores.detach().unflatten(2, (-1, bias_BQL.shape[1])).add_(bias_BQL[:, None, None])  # It changes no gradient.
    return (scores.softmax(-1) @ value_BKLD).view(query_BHQD.shape)


def as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
