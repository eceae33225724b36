"""One optimizer update from a step's rows: a reference pass and one training pass over each packed micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from abbel_cli.agent.records import Tokens
from abbel_cli.errors import AbbelError
from abbel_cli.interrupts import uninterrupted
from abbel_cli.models.budget import HEAD_LOGITS, Budget
from abbel_cli.ranks.world import WORLD
from abbel_cli.seeds import derive_seed
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.head import Head
from abbel_cli.training.loss import Objective, kl_estimate
from abbel_cli.training.optimizer import Optimizer
from abbel_cli.training.packing import Row, Tree, pack, share_out
from abbel_cli.training.policy import Policy

_MOST_SKIPPED_IN_A_ROW = 3
_SMALLEST_MICRO_BATCH = 256
_FILLER = Row(Tokens([0], [0], []), 0.0)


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
    def __init__(
        self, policy: Policy, optimizer: Optimizer, objective: Objective, micro_batch_tokens: int, stored_tokens: int
    ) -> None:
        """A micro-batch of over `stored_tokens` has its activations recomputed in the backward pass."""
        self.policy, self.optimizer, self.objective = policy, optimizer, objective
        self.micro_batch_tokens, self.stored_tokens = micro_batch_tokens, stored_tokens
        self.head = Head(objective.temperature, HEAD_LOGITS[policy.machine.device.type])
        self.updates = 0
        self._skipped = 0

    def update(self, rows: Sequence[Row]) -> Update:
        result = self.backward(rows)
        self._skipped = self._skipped + 1 if result.grad_norm is None else 0
        if self._skipped == _MOST_SKIPPED_IN_A_ROW:
            raise AbbelError(f"The gradient was not finite in {self._skipped} steps running; try a lower --lr.")
        with uninterrupted():
            if result.grad_norm is not None:
                self.optimizer.step(result.grad_norm)
            self.updates += 1
        self.optimizer.zero_grad()
        return result

    def backward(self, rows: Sequence[Row]) -> Update:
        """Leave the gradient of the mean loss in the optimizer. Out of memory, start again with smaller passes."""
        while True:
            self.optimizer.zero_grad()
            try:
                return self._accumulate(rows)
            except torch.OutOfMemoryError:
                if WORLD.size > 1:  # The other ranks are inside a collective, and cannot be called back.
                    advice = f"repeat the command with --micro-batch-tokens {self.micro_batch_tokens // 2}"
                    raise AbbelError(f"Rank {WORLD.rank} ran out of memory in an update; {advice}.") from None
                if self.micro_batch_tokens <= _SMALLEST_MICRO_BATCH and not self.stored_tokens:
                    raise AbbelError(
                        "One call does not fit in memory; lower --max-prompt-tokens, or use LoRA."
                    ) from None
            self.stored_tokens = self.micro_batch_tokens // 2 if self.micro_batch_tokens > _SMALLEST_MICRO_BATCH else 0
            self.micro_batch_tokens = max(self.micro_batch_tokens // 2, _SMALLEST_MICRO_BATCH)
            self.policy.machine.release_memory()

    def _accumulate(self, rows: Sequence[Row]) -> Update:
        device = self.policy.machine.device
        # The denominator counts every row, so neither micro-batches nor skipped rows change the gradient.
        trained = sum(row.trained for row in rows)
        needed = [row for row in rows if row.advantage or self.objective.needs_every_row]
        own = share_out(needed, WORLD.size)[WORLD.rank]
        trees = list(pack(own, self.micro_batch_tokens, device, share=self.policy.packs))
        fillers = max(WORLD.gather(len(trees))) - len(trees)
        sums = torch.zeros(4, device=device)
        for tree in trees:
            sums += self._micro_batch(tree, 1 / trained)
        # Every pass is a collective, so a rank with fewer trees makes up the number with passes that weigh nothing.
        for _ in range(fillers):
            self._micro_batch(next(pack([_FILLER], 1, device)), 0.0)
        norm, measured = self.optimizer.gradient_norm(), sum(row.trained for row in needed)
        loss, *totals, computed = map(sum, zip(*WORLD.gather([*sums.tolist(), sum(map(len, trees))])))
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

    def _micro_batch(self, tree: Tree, weight: float) -> Tensor:
        """Add one tree's gradient. Returns its share of the loss, and its summed KL, entropy and gap."""
        targets, sums = tree.targets, torch.zeros(4, device=tree.ids.device)
        references = (
            self.head.logprobs(*self.policy.reference_forward(tree), targets) if self.objective.kl_coef else None
        )

        def loss_of(entries: slice, logprob: Tensor, entropy: Tensor) -> Tensor:
            sampled = targets.sampled_logprob[entries]
            reference = None if references is None else references[entries]
            losses = self.objective.token_losses(logprob, entropy, targets.advantage[entries], sampled, reference)
            with torch.no_grad():
                kl = kl_estimate(logprob, logprob if reference is None else reference)
                sums.add_(torch.stack([losses * weight, kl, entropy, (logprob - sampled).abs()]).sum(1))
            return losses.sum() * weight * WORLD.size  # FSDP averages over the ranks.

        self.head.loss(*self.policy.forward(tree, len(tree) > self.stored_tokens), targets, loss_of).backward()
        return sums


def build_learner(budget: Budget, settings: TrainSettings, objective: Objective, sleeps: bool) -> Learner:
    """`sleeps` says that no engine holds memory during updates."""
    seed = derive_seed(settings.seed, "adapter")
    policy = Policy(budget.source, budget.machine, budget.lora_rank, objective.kl_coef > 0, seed)
    optimizer = Optimizer(policy.trainable(), settings.lr or 0.0, settings.weight_decay, settings.max_grad_norm)
    micro_batch = settings.micro_batch_tokens or budget.micro_batch_tokens(sleeps)
    return Learner(policy, optimizer, objective, micro_batch, budget.stored_tokens(sleeps))
