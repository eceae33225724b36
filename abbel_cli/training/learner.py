"""One optimizer update from a step's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from abbel_cli.errors import AbbelError
from abbel_cli.models.budget import Budget
from abbel_cli.ranks.world import WORLD
from abbel_cli.seeds import derive_seed
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.lanes import cores_of_one
from abbel_cli.training.loss import Objective
from abbel_cli.training.optimizer import Optimizer
from abbel_cli.training.packing import Row, share_out
from abbel_cli.training.passes import Passes
from abbel_cli.training.policy import Policy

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
    batch_tokens: int
    computed_tokens: int
    trained_tokens: int


class Learner:
    def __init__(self, passes: Passes, optimizer: Optimizer) -> None:
        self.passes, self.optimizer, self.policy, self.objective = passes, optimizer, passes.policy, passes.objective
        self.updates = 0
        self._skipped = 0
        optimizer.zero_grad()

    def update(self, rows: Sequence[Row]) -> Update:
        result = self.backward(rows)
        self.step(result)
        return result

    def step(self, result: Update) -> None:
        """Change the weights by the gradient that `backward` left."""
        self._skipped = self._skipped + 1 if result.grad_norm is None else 0
        if self._skipped == _MOST_SKIPPED_IN_A_ROW:
            raise AbbelError(f"The gradient was not finite in {self._skipped} steps running; try a lower --lr.")
        self.updates += 1
        if result.grad_norm is not None:
            self.optimizer.step(result.grad_norm)
        self.optimizer.zero_grad()

    def backward(self, rows: Sequence[Row]) -> Update:
        """Leave the gradient of the mean loss in the optimizer. Out of memory, start again with smaller passes."""
        while True:
            self.optimizer.zero_grad()
            try:
                return self._accumulate(rows)
            except torch.OutOfMemoryError:
                self.passes.shrink()
            self.policy.machine.release_memory()

    def _accumulate(self, rows: Sequence[Row]) -> Update:
        # The denominator counts every row, so neither micro-batches nor skipped rows change the gradient.
        trained = sum(row.trained for row in rows)
        needed = [row for row in rows if row.advantage or self.objective.needs_every_row]
        sums = self.passes.add_gradient(share_out(needed, WORLD.size)[WORLD.rank], 1 / max(trained, 1))
        norm, measured = self.optimizer.gradient_norm(), sum(row.trained for row in needed)
        loss, *totals, computed = map(sum, zip(*WORLD.gather(sums)))
        kl, entropy, gap = (total / measured if measured and math.isfinite(total) else None for total in totals)
        return Update(
            loss=loss,
            grad_norm=norm if math.isfinite(norm) else None,
            kl=kl if self.objective.kl_coef else None,
            entropy=entropy,
            logprob_gap=gap,
            batch_tokens=sum(len(row.tokens.prompt) + len(row.tokens.reply) for row in rows),
            computed_tokens=int(computed),
            trained_tokens=trained,
        )


def build_learner(budget: Budget, settings: TrainSettings, objective: Objective, sleeps: bool) -> Learner:
    """`sleeps` says that no engine holds memory during updates."""
    seed, stored = derive_seed(settings.seed, "adapter"), budget.stored_tokens(sleeps)
    lanes = 1 if settings.micro_batch_tokens else budget.lanes
    with cores_of_one(lanes):
        policy = Policy(budget.source, budget.machine, budget.lora_rank, objective.kl_coef > 0, seed, budget.compile)
    optimizer = Optimizer(policy.trainable(), settings.lr or 0.0, settings.weight_decay, settings.max_grad_norm)
    micro_batch = settings.micro_batch_tokens or budget.micro_batch_tokens(sleeps)
    return Learner(Passes(policy, objective, micro_batch, stored, lanes if policy.compiled else 1), optimizer)
