"""From one rank's rows to their gradient: a reference pass and one training pass over each packed micro-batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from abbel_cli.agent.records import Tokens
from abbel_cli.errors import AbbelError
from abbel_cli.models.budget import HEAD_LOGITS
from abbel_cli.ranks.world import WORLD
from abbel_cli.training.head import Head
from abbel_cli.training.lanes import InOrder, cores_of_one, side_by_side
from abbel_cli.training.loss import Objective, kl_estimate
from abbel_cli.training.packing import Row, Tree, chain, pack, share_out, trunk_of
from abbel_cli.training.policy import Policy
from abbel_cli.training.trunk import Trunk

_SMALLEST_MICRO_BATCH = 256
_SHORTEST_TRUNK = 32
_REHEARSAL = Row(Tokens([0] * 64, [0] * 192, []), 1.0)


class Passes:
    def __init__(
        self, policy: Policy, objective: Objective, micro_batch_tokens: int, stored_tokens: int, lanes: int = 1
    ) -> None:
        """Micro-batches in flight with over `stored_tokens` have their activations recomputed in the backward pass."""
        self.policy, self.objective, self.device = policy, objective, policy.machine.device
        self.micro_batch_tokens, self.stored_tokens, self.lanes = micro_batch_tokens, stored_tokens, lanes
        self.head = Head(objective.temperature, HEAD_LOGITS[self.device.type])
        if policy.compiled:
            with cores_of_one(lanes):
                self.head.compile(policy.source.config.vocab_size, policy.machine)
                # Lanes cannot compile, so every graph is made now. A GPU may have no room while its engine is awake.
                if not policy.machine.has_gpu:
                    self._add(list(pack([_REHEARSAL], 0, self.device)), 0.0)

    def add_gradient(self, rows: Sequence[Row], weight: float) -> list[float]:
        """Returns the weighted loss, and the summed KL, entropy, gap and computed tokens."""
        shared = self._trunk_of(rows)
        packed = partial(pack, budget=self.micro_batch_tokens, device=self.device, share=self.policy.packs)
        trees = [tree for part in share_out(rows, self.lanes) for tree in packed(part, trunk=len(shared))]
        lanes = self.lanes if self.lanes * max(map(len, trees), default=0) <= self.stored_tokens else 1
        trees = sorted(trees, key=len, reverse=True) if lanes > 1 else trees  # So that the lanes end together.
        # Every pass is a collective, so a rank with fewer trees makes up the number with passes that count for nothing.
        fillers = max(WORLD.gather(len(trees))) - len(trees)
        sums = self._add(trees, weight, chain(shared, self.device) if shared else None, lanes, fillers)
        return [*sums.tolist(), sum(map(len, trees), len(shared))]

    def shrink(self) -> None:
        """Call when memory has run out."""
        tokens = self.micro_batch_tokens
        if WORLD.size > 1:  # The other ranks are inside a collective, and cannot be called back.
            advice = f"repeat the command with --micro-batch-tokens {tokens // 2}"
            raise AbbelError(f"Rank {WORLD.rank} ran out of memory in an update; {advice}.") from None
        if tokens <= _SMALLEST_MICRO_BATCH and not self.stored_tokens:
            raise AbbelError("One call does not fit in memory; lower --max-prompt-tokens, or use LoRA.") from None
        self.stored_tokens = tokens // 2 if tokens > _SMALLEST_MICRO_BATCH else 0
        self.micro_batch_tokens = max(tokens // 2, _SMALLEST_MICRO_BATCH)

    def _trunk_of(self, rows: Sequence[Row]) -> list[int]:
        """Its activations are held through the whole update, which sharded weights do not allow."""
        shared = trunk_of(rows)[: self.stored_tokens // 8] if self.policy.packs and WORLD.size == 1 else []
        several = sum(len(row.inputs) - len(shared) for row in rows) > self.micro_batch_tokens
        return shared if several and len(shared) >= _SHORTEST_TRUNK else []

    def _add(
        self, real: list[Tree], weight: float, shared: Tree | None = None, lanes: int = 1, fillers: int = 0
    ) -> Tensor:
        trees, sums = real + [chain([0], self.device) for _ in range(fillers)], torch.zeros(4, device=self.device)
        leaves: list[Tensor] = list(self.policy.trainable().values())
        trunk = Trunk() if shared else None

        def train(number: int) -> tuple[Tensor, Sequence[Tensor]]:
            loss, own_sums = self._loss(trees[number], weight * (number < len(real)), references[number], trunk)
            if lanes > 1:  # Threads would add their gradients up in any order.
                return own_sums, torch.autograd.grad(loss, leaves)
            loss.backward()
            return own_sums, ()

        with side_by_side(lanes) as in_order:
            references = self._references(trees, shared, in_order) if self.objective.kl_coef else [None] * len(trees)
            if shared and trunk:
                self.policy.forward(shared, trunk=trunk)
                leaves += trunk.leaves()
            # torch would make a leaf's node on first use, under a lock and then the GIL, which can deadlock threads.
            edges = [get_gradient_edge(leaf) for leaf in leaves] if lanes > 1 else []
            for number, (own_sums, gradients) in enumerate(in_order(train, range(len(trees)))):
                sums += own_sums if number < len(real) else 0
                torch.autograd.backward(edges, gradients)
            if trunk:
                trunk.backward()
        return sums

    def _references(self, trees: list[Tree], shared: Tree | None, in_order: InOrder) -> Sequence[Tensor | None]:
        trunk = Trunk() if shared else None
        with self.policy.as_reference() as forward:
            if shared:
                forward(shared, trunk)
            return list(in_order(lambda tree: self.head.logprobs(*forward(tree, trunk), tree.targets), trees))

    def _loss(self, tree: Tree, weight: float, references: Tensor | None, trunk: Trunk | None) -> tuple[Tensor, Tensor]:
        """The loss to take the gradient of; and the tree's share of the loss, with its summed KL, entropy and gap."""
        targets, sums = tree.targets, torch.zeros(4, device=self.device)

        def loss_of(entries: slice, logprob: Tensor, entropy: Tensor) -> Tensor:
            sampled = targets.sampled_logprob[entries]
            reference = None if references is None else references[entries]
            losses = self.objective.token_losses(logprob, entropy, targets.advantage[entries], sampled, reference)
            with torch.no_grad():
                kl = kl_estimate(logprob, logprob if reference is None else reference)
                sums.add_(torch.stack([losses * weight, kl, entropy, (logprob - sampled).abs()]).sum(1))
            return losses.sum() * weight * WORLD.size  # FSDP averages over the ranks.

        hidden = self.policy.forward(tree, len(tree) > self.stored_tokens, trunk)
        return self.head.loss(*hidden, targets, loss_of), sums
