"""The built-in losses."""

import torch
from torch import Tensor

from abbel_cli.core.components import TokenBatch, tokenwise
from abbel_cli.learner.objective import CLIP, clamped_exp

DUAL_CLIP = 3.0


@tokenwise
def clipped(tokens: TokenBatch) -> Tensor:
    """Returns the dual-clipped policy gradient's loss."""
    ratio, advantage = clamped_exp(tokens.logprob - tokens.old_logprob), tokens.advantage
    losses = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
    return torch.where(advantage < 0, torch.minimum(losses, -advantage * DUAL_CLIP), losses)


@tokenwise
def cross_entropy(tokens: TokenBatch) -> Tensor:
    return -tokens.logprob
