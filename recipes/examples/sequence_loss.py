"""A loss of whole sequences: `abbel train demo --loss sequence_loss.py:gspo`."""

import torch

from abbel_cli import TokenBatch


def gspo(tokens: TokenBatch) -> torch.Tensor:
    """Returns the clipped loss with one ratio for each sequence, the geometric mean of its tokens', as in GSPO."""
    ratio = tokens.sequence_mean(tokens.logprob - tokens.old_logprob).exp()
    return -torch.minimum(ratio * tokens.advantage, ratio.clamp(1 - 3e-4, 1 + 4e-4) * tokens.advantage)
