"""One optimizer update from a step's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from abbel_cli.core.settings import TrainSettings
from abbel_cli.cpu.lanes import threads_per_lane
from abbel_cli.learner.gradients import GradientAccumulator
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.optimizer import Optimizer
from abbel_cli.learner.packing import TrainingSample, partition
from abbel_cli.learner.policy import Policy
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.util.errors import AbbelError
from abbel_cli.util.hashing import derive_seed

_MOST_SKIPPED_IN_A_ROW = 3


@dataclass(frozen=True)
class Update:
    """Means over the tokens that went through the model; None where there was nothing to measure."""

    loss: float
    grad_norm: float | None
    """Before clipping. None if it was not finite, and the update was skipped."""
    kl: float | None
    entropy: float | None
    logprob_gap: float | None
    clipped: float | None
    """The share of tokens whose ratio has passed the clip in the direction of their advantage."""
    batch_tokens: int
    computed_tokens: int
    trained_tokens: int


class Learner:
    def __init__(self, accumulator: GradientAccumulator, optimizer: Optimizer) -> None:
        self.accumulator, self.optimizer, self.policy, self.objective = (
            accumulator,
            optimizer,
            accumulator.policy,
            accumulator.objective,
        )
        self.updates = 0
        self._skipped = 0
        optimizer.zero_grad()

    def update(self, samples: Sequence[TrainingSample]) -> Update:
        result = self.backward(samples)
        self.step(result)
        return result

    def step(self, result: Update) -> None:
        """Changes the weights by the gradient that `backward` left."""
        self._skipped = self._skipped + 1 if result.grad_norm is None else 0
        if self._skipped == _MOST_SKIPPED_IN_A_ROW:
            raise AbbelError(f"The gradient was not finite in {self._skipped} steps running; try a lower --lr.")
        self.updates += 1
        if result.grad_norm is not None:
            self.optimizer.step(result.grad_norm)
        self.optimizer.zero_grad()

    def backward(self, samples: Sequence[TrainingSample]) -> Update:
        """Leaves the gradient of the mean loss in the optimizer. Out of memory, start again with smaller passes."""
        while True:
            self.optimizer.zero_grad()
            try:
                return self._accumulate(samples)
            except torch.OutOfMemoryError:
                self.accumulator.shrink()
            self.policy.machine.release_memory()

    def _accumulate(self, samples: Sequence[TrainingSample]) -> Update:
        ranks = self.policy.machine.ranks
        # The denominator counts every row, so neither micro-batches nor skipped rows change the gradient.
        trained = sum(sample.trained for sample in samples)
        needed = [sample for sample in samples if sample.advantage or self.objective.needs_every_sample]
        sums = self.accumulator.add_gradient(partition(needed, ranks.size)[ranks.rank], 1 / max(trained, 1))
        norm, measured = self.optimizer.gradient_norm(), sum(sample.trained for sample in needed)
        loss, *totals, computed = map(sum, zip(*ranks.all_gather(sums)))
        kl, entropy, gap, clipped = (
            total / measured if measured and math.isfinite(total) else None for total in totals
        )
        return Update(
            loss=loss,
            grad_norm=norm if math.isfinite(norm) else None,
            kl=kl if self.objective.kl_coef else None,
            entropy=entropy,
            logprob_gap=gap,
            clipped=clipped,
            batch_tokens=sum(len(sample.tokens.prompt) + len(sample.tokens.reply) for sample in samples),
            computed_tokens=int(computed),
            trained_tokens=trained,
        )


def build_learner(
    plan: MemoryPlan, settings: TrainSettings, objective: Objective, sleeps: bool, served: Sequence[torch.Tensor] = ()
) -> Learner:
    """Loads the policy and its optimizer. `sleeps` says that no engine holds memory during updates.

    `served` holds the engine's weights, where the policy is to share them.
    """
    seed, stored = derive_seed(settings.seed, "adapter"), plan.stored_tokens(sleeps)
    lanes = 1 if settings.micro_batch_tokens else plan.lanes
    with threads_per_lane(lanes):
        policy = Policy(
            plan.source,
            plan.machine,
            plan.lora_rank,
            objective.kl_coef > 0,
            seed,
            plan.compile,
            settings.lora_alpha,
            plan.context,
            served,
        )
    optimizer = Optimizer(
        policy.trainable(), settings.lr or 0.0, settings.weight_decay, settings.max_grad_norm, policy.machine.ranks
    )
    micro_batch = settings.micro_batch_tokens or plan.micro_batch_tokens(sleeps)
    accumulator = GradientAccumulator(policy, objective, micro_batch, stored, lanes if policy.compiled else 1)
    accumulator.keeps_old_logprobs = settings.updates_per_step > 1
    return Learner(accumulator, optimizer)
