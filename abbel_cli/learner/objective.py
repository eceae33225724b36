"""The loss of each token: the policy's, with the KL term and the entropy bonus."""

from dataclasses import dataclass

from torch import Tensor

from abbel_cli.core.components import Loss, TokenBatch
from abbel_cli.learner.packing import Targets
from abbel_cli.util.errors import UserError

CLIP = 0.2
MAX_KL = 10.0
MAX_IMPORTANCE = 2.0
_MAX_LOG_RATIO = 20.0


def clamped_exp(log_ratio: Tensor) -> Tensor:
    """Returns the ratio. One that overflowed would have a NaN gradient, even where a later clamp hid it."""
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp()


def old_logprob(logprob: Tensor, targets: Targets) -> Tensor:
    """Returns the log-probabilities before the step. In its first update, those are this very pass's."""
    return targets.old_logprob.where(~targets.old_logprob.isnan(), logprob.detach())


def kl_estimate(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Returns Schulman's k3 estimate of the KL divergence."""
    log_ratio = (reference_logprob - logprob).clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)
    return (log_ratio.expm1() - log_ratio).clamp(max=MAX_KL)


@dataclass(frozen=True)
class Objective:
    loss: Loss
    kl_coef: float = 0.0
    entropy_coef: float = 0.0
    temperature: float = 1.0
    importance: bool = False
    """Weigh each token by how much likelier it is now than when it was sampled, for stale rollouts."""

    @property
    def is_tokenwise(self) -> bool:
        return getattr(self.loss, "is_tokenwise", False)

    @property
    def needs_every_sample(self) -> bool:
        """Whether a row with no advantage still has a gradient."""
        return bool(self.kl_coef or self.entropy_coef or not self.is_tokenwise)

    def token_losses(self, logprob: Tensor, entropy: Tensor, targets: Targets, reference: Tensor | None) -> Tensor:
        old = old_logprob(logprob, targets)
        losses = self.loss(TokenBatch(logprob, old, targets.advantage, targets.sequence))
        if getattr(losses, "shape", None) != logprob.shape:
            raise UserError("The --loss must return a tensor with one loss for each token; abbel takes their mean.")
        if self.importance:
            losses = losses * clamped_exp(old - targets.sampled_logprob).clamp(max=MAX_IMPORTANCE)
        if reference is not None:
            losses = losses + self.kl_coef * kl_estimate(logprob, reference)
        return (losses - self.entropy_coef * entropy) * targets.weight
