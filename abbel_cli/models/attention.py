"""What decides which tokens see which, and the attention that such layouts share."""

from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_LONGEST_FOR_MATMUL = 2048


class Attention(NamedTuple):
    """One attention layer, and how it scores its keys."""

    module: nn.Module
    scale: float
    window: int | None = None
    """A token sees this many, itself included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """For each head, a score that takes a share of the softmax and has no value."""

    @property
    def is_fusable(self) -> bool:
        """Whether a fused kernel can compute it."""
        return not self.softcap and self.sinks is None

    def capped(self, scores: Tensor) -> Tensor:
        return soft_cap(scores, self.softcap)

    def softmax(self, scores: Tensor) -> Tensor:
        """Returns the keys' weights, from masked scores whose second dimension is the heads."""
        if self.sinks is None:
            return scores.softmax(-1)
        sinks = self.sinks.to(scores.dtype).view(-1, *[1] * (scores.dim() - 2)).expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


class Layout(Protocol):
    def attend(self, layer: Attention, query_HND: Tensor, key_KND: Tensor, value_KND: Tensor) -> Tensor:
        """Attends with N tokens, H query heads and K key heads of width D. Returns [N, H, D]."""
        ...

    def recur(self, mixer: nn.Module, hidden_NC: Tensor) -> Tensor:
        """Takes the tokens through a recurrent layer, each from the state that its predecessors left."""
        ...


def soft_cap(values: Tensor, cap: float | None) -> Tensor:
    return (values / cap).tanh() * cap if cap else values


def suits_matmul(layer: Attention, query: Tensor) -> bool:
    """Returns whether two matrix products, which beat the fused kernel on a CPU, can hold the scores in their dtype.

    Biased keys make scores too large for bf16 to hold, so those keep the fused kernel.
    """
    keys = getattr(layer.module, "k_proj", None) or getattr(layer.module, "qkv_proj", None)
    return query.is_cpu and (query.dtype == torch.float32 or (keys is not None and keys.bias is None))


def masked_attention(
    layer: Attention, query_BHQD: Tensor, key_BKLD: Tensor, value_BKLD: Tensor, bias_BQL: Tensor
) -> Tensor:
    """Computes grouped-query attention under an additive mask. Returns [B, H, Q, D]."""
    inputs = query_BHQD, key_BKLD, value_BKLD
    if key_BKLD.shape[2] <= _LONGEST_FOR_MATMUL and suits_matmul(layer, query_BHQD):
        return _by_matmul(layer, *inputs, bias_BQL)
    if layer.is_fusable:
        return F.scaled_dot_product_attention(*inputs, bias_BQL[:, None], scale=layer.scale, enable_gqa=True)

    def in_fp32(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _by_matmul(layer, query.float(), key.float(), value.float(), bias_BQL).to(query.dtype)

    # As a fused kernel does, it keeps no scores for the backward pass.
    return checkpoint(in_fp32, *inputs, use_reentrant=False) if torch.is_grad_enabled() else in_fp32(*inputs)


def _by_matmul(layer: Attention, query_BHQD: Tensor, key_BKLD: Tensor, value_BKLD: Tensor, bias_BQL: Tensor) -> Tensor:
    (batch, heads, queries, width), key_heads = query_BHQD.shape, key_BKLD.shape[1]
    scores = layer.capped((query_BHQD * layer.scale).reshape(batch, key_heads, -1, width) @ key_BKLD.mT)
    scores.detach().unflatten(2, (-1, queries)).add_(bias_BQL[:, None, None])  # It changes no gradient.
    weights = layer.softmax(scores.view(batch, heads, queries, -1)).reshape(scores.shape)
    return (weights @ value_BKLD).view(batch, heads, queries, -1)


def as_bias(allowed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
