"""From one rank's rows to their gradient: a reference pass and one training pass over each packed micro-batch."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from abbel_cli.core.records import Tokens
from abbel_cli.cpu.lanes import InOrder, parallel_lanes, threads_per_lane
from abbel_cli.learner.head import ChunkedHead
from abbel_cli.learner.objective import CLIP, Objective, kl_estimate, old_logprob
from abbel_cli.learner.packing import PrefixTree, TrainingSample, chain, pack, partition, shared_prompt
from abbel_cli.learner.policy import Policy
from abbel_cli.learner.tree_attention import SharedPrefix
from abbel_cli.models.memory_plan import head_logits
from abbel_cli.util.errors import AbbelError

_SMALLEST_MICRO_BATCH = 256
_SHORTEST_PREFIX = 32
_REHEARSAL = Tokens([0] * 64, [0] * 192, [])


class GradientAccumulator:
    keeps_old_logprobs = False
    """Set for several updates on one batch."""

    def __init__(
        self, policy: Policy, objective: Objective, micro_batch_tokens: int, stored_tokens: int, lanes: int = 1
    ) -> None:
        """Sets up the passes. Micro-batches in flight with over `stored_tokens` use gradient checkpointing."""
        self.policy, self.objective, self.device = policy, objective, policy.machine.device
        self.micro_batch_tokens, self.stored_tokens, self.lanes = micro_batch_tokens, stored_tokens, lanes
        self.ranks = policy.machine.ranks
        self.head = ChunkedHead(objective.temperature, head_logits(policy.machine))
        if policy.compiled:
            with threads_per_lane(lanes):
                self.head.compile(policy.source.config.get_text_config().vocab_size, policy.machine)
                # Lanes cannot compile, so every graph is made now. A GPU may have no room while its engine is awake.
                if not policy.machine.has_gpu:
                    self._add(list(pack([TrainingSample(_REHEARSAL, 1.0)], 0, self.device)), 0.0)

    def add_gradient(self, samples: Sequence[TrainingSample], weight: float) -> list[float]:
        """Returns the weighted loss, and the summed KL, entropy, gap, clipped and computed tokens."""
        shared = self._shared_prompt(samples)
        packed = partial(pack, budget=self.micro_batch_tokens, device=self.device, share=self.policy.packs)
        trees = [tree for part in partition(samples, self.lanes) for tree in packed(part, prefix=len(shared))]
        lanes = self.lanes if self.lanes * max(map(len, trees), default=0) <= self.stored_tokens else 1
        trees = sorted(trees, key=len, reverse=True) if lanes > 1 else trees  # So that the lanes end together.
        # Every pass is a collective, so a rank with fewer trees makes up the number with passes that count for nothing.
        fillers = max(self.ranks.all_gather(len(trees))) - len(trees)
        sums = self._add(trees, weight, chain(shared, self.device) if shared else None, lanes, fillers)
        return [*sums.tolist(), sum(map(len, trees), len(shared))]

    def shrink(self) -> None:
        """Halves the micro-batches, after memory has run out."""
        tokens = self.micro_batch_tokens
        if self.ranks.size > 1:  # The other ranks are inside a collective, and cannot be called back.
            advice = f"repeat the command with --micro-batch-tokens {tokens // 2}"
            raise AbbelError(f"Rank {self.ranks.rank} ran out of memory in an update; {advice}.") from None
        if tokens <= _SMALLEST_MICRO_BATCH and not self.stored_tokens:
            raise AbbelError("One call does not fit in memory; lower --max-prompt-tokens, or use LoRA.") from None
        self.stored_tokens = min(self.stored_tokens, tokens // 2) if tokens > _SMALLEST_MICRO_BATCH else 0
        self.micro_batch_tokens = max(tokens // 2, _SMALLEST_MICRO_BATCH)

    def _shared_prompt(self, samples: Sequence[TrainingSample]) -> list[int]:
        """Returns the prefix to compute once. Its activations outlast each pass, which sharded weights do not allow."""
        shared = shared_prompt(samples)[: self.stored_tokens // 8] if self.policy.packs and self.ranks.size == 1 else []
        several = sum(len(sample.inputs) - len(shared) for sample in samples) > self.micro_batch_tokens
        return shared if several and len(shared) >= _SHORTEST_PREFIX else []

    def _add(
        self, real: list[PrefixTree], weight: float, shared: PrefixTree | None = None, lanes: int = 1, fillers: int = 0
    ) -> Tensor:
        trees, sums = real + [chain([0], self.device) for _ in range(fillers)], torch.zeros(5, device=self.device)
        leaves: list[Tensor] = list(self.policy.trainable().values())
        prefix = SharedPrefix() if shared else None

        def train(number: int) -> tuple[Tensor, Sequence[Tensor]]:
            loss, own_sums = self._loss(trees[number], weight * (number < len(real)), references[number], prefix)
            if lanes > 1:  # Threads would add their gradients up in any order.
                return own_sums, torch.autograd.grad(loss, leaves)
            loss.backward()
            return own_sums, ()

        with parallel_lanes(lanes) as in_order:
            references = self._references(trees, shared, in_order) if self.objective.kl_coef else [None] * len(trees)
            if shared and prefix:
                self.policy.forward(shared, prefix=prefix)
                leaves += prefix.leaves()
            # torch would make a leaf's node on first use, under a lock and then the GIL, which can deadlock threads.
            edges = [get_gradient_edge(leaf) for leaf in leaves] if lanes > 1 else []
            for number, (own_sums, gradients) in enumerate(in_order(train, range(len(trees)))):
                sums += own_sums if number < len(real) else 0
                torch.autograd.backward(edges, gradients)
            if prefix:
                prefix.backward()
        return sums

    def _references(
        self, trees: list[PrefixTree], shared: PrefixTree | None, in_order: InOrder
    ) -> Sequence[Tensor | None]:
        prefix = SharedPrefix() if shared else None
        with self.policy.as_reference() as forward:
            if shared:
                forward(shared, prefix)
            return list(in_order(lambda tree: self.head.logprobs(*forward(tree, prefix), tree.targets), trees))

    def _loss(
        self, tree: PrefixTree, weight: float, references: Tensor | None, prefix: SharedPrefix | None
    ) -> tuple[Tensor, Tensor]:
        """Returns the loss to differentiate, and the tree's sums of loss, KL, entropy, gap and clipped tokens."""
        targets, sums = tree.targets, torch.zeros(5, device=self.device)
        old = torch.empty_like(targets.old_logprob)

        def loss_of(entries: slice, logprob: Tensor, entropy: Tensor) -> Tensor:
            own = targets[entries]
            reference = None if references is None else references[entries]
            losses = self.objective.token_losses(logprob, entropy, own, reference)
            with torch.no_grad():
                kl = kl_estimate(logprob, logprob if reference is None else reference)
                old[entries] = old_logprob(logprob, own)
                gap, ratio = (old[entries] - own.sampled_logprob).abs(), (logprob - old[entries]).exp()
                clipped = (ratio - 1) * own.advantage.sign() > CLIP
                sums.add_(torch.stack([losses * weight, kl, entropy, gap, clipped]).sum(1))
            return losses.sum() * weight * self.ranks.size  # FSDP averages over the ranks.

        hidden = self.policy.forward(tree, len(tree) > self.stored_tokens, prefix)
        chunked = loss_of if self.objective.is_tokenwise else self.head.linearized(*hidden, targets, loss_of)
        loss = self.head.loss(*hidden, targets, chunked)
        if self.keeps_old_logprobs:
            by_sample = old[targets.sequence.argsort(stable=True)].cpu().split([one.trained for one in tree.samples])
            for sample, logprobs in zip(tree.samples, by_sample):
                sample.old_logprobs[:] = logprobs.tolist()
        return loss, sums
