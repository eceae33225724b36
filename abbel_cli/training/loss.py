"""The loss of each token."""

from dataclasses import dataclass

import torch
from torch import Tensor

CLIP = 0.2
DUAL_CLIP = 3.0
MAX_KL = 10.0
MAX_IMPORTANCE = 2.0
_MAX_LOG_RATIO = 20.0


def bounded_ratio(log_ratio: Tensor) -> Tensor:
    """Bounded before the exponential: one that overflows has a NaN gradient even where a later clamp hides it."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def policy_loss(logprob: Tensor, old_logprob: Tensor, advantage: Tensor) -> Tensor:
    """The dual-clipped policy gradient."""
    ratio = bounded_ratio(logprob - old_logprob)
    clipped = torch.maximum(-advantage * ratio, -advantage * ratio.clamp(1 - CLIP, 1 + CLIP))
    return torch.where(advantage < 0, torch.minimum(clipped, -advantage * DUAL_CLIP), clipped)


def kl_estimate(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Schulman's k3."""
    log_ratio = (reference_logprob - logprob).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)


@dataclass(frozen=True)
class Objective:
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    temperature: float = 1.0
    importance: bool = False
    """Weigh each token by how much likelier it is now than when it was sampled, for stale rollouts."""
    imitate: bool = False
    """Plain cross-entropy, for warm starts."""

    @property
    def needs_every_row(self) -> bool:
        """Whether a row with no advantage still has a gradient."""
        return bool(self.kl_coef or self.entropy_coef)

    def token_losses(
        self, logprob: Tensor, entropy: Tensor, advantage: Tensor, sampled: Tensor, reference: Tensor | None
    ) -> Tensor:
        if self.imitate:
            return -logprob
        # With one update for each batch, the old policy is this very pass.
        old = logprob.detach()
        losses = policy_loss(logprob, old, advantage)
        if self.importance:
            losses = losses * bounded_ratio(old - sampled).clamp(max=MAX_IMPORTANCE)
        if reference is not None:
            losses = losses + self.kl_coef * kl_estimate(logprob, reference)
        return losses - self.entropy_coef * entropy
