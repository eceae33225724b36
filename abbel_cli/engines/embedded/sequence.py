"""A request in progress, and the drawing of its next token."""

import random
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from abbel_cli.engines.embedded.linear import Adapter
from abbel_cli.engines.sampler import Request, SampledTokens
from abbel_cli.models.recurrent import State

Page = list[Tensor]
"""A copy of one page of every layer's keys and values."""


@dataclass(eq=False)
class Sequence:
    key: int
    request: Request
    adapter: Adapter | None
    tokens: list[int] = field(init=False)
    computed: int = 0
    """How many of the tokens have their keys and values cached."""
    result: SampledTokens = field(default_factory=SampledTokens)
    done: bool = False
    pages: list[int] = field(default_factory=list)
    copies: list[Page] = field(default_factory=list)
    """Of its first, full pages, as the store of prefixes holds them."""
    states: dict[nn.Module, State] = field(default_factory=dict)
    """Of its recurrent layers."""
    fork: int = 0
    """Where its prompt parts from an earlier one. Its states there are worth keeping."""
    stale: bool = False
    """The weights changed under it, so no other request may reuse its cache."""
    cache: Any = None
    """On the plain path, its own transformers cache."""
    twins: list["Sequence"] = field(default_factory=list)
    """Other requests that have the same tokens in this pass. They compute nothing, and sample from its logits."""

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt[: -1 if self.request.scored else None]
        self._rng = random.Random(self.request.seed)

    @property
    def first_read(self) -> int:
        """The first position whose logits are still needed."""
        return len(self.tokens) - (self.request.scored - len(self.result.ids) if self.request.scored else 1)

    def reads(self, count: int) -> int:
        """Returns how many of the next `count` tokens, at their end, need logits."""
        return max(0, min(count, self.computed + count - self.first_read))

    def draws(self, reads: int) -> list[tuple[float, int]]:
        """Returns, for each such token, a uniform number to sample with, or else the id that is being scored."""
        if not self.request.scored:
            return [(self._rng.random(), -1)] * reads if reads else []
        start = self.first_read + 1
        return [(0.0, token) for token in self.request.prompt[start : start + reads]]

    def accept(self, token: int, logprob: float) -> None:
        request, result = self.request, self.result
        result.ids.append(token)
        result.logprobs.append(logprob)
        if request.scored:
            self.done = len(result.ids) == request.scored
        else:
            self.tokens.append(token)
            self.done = token in request.stop_ids or len(result.ids) == request.max_tokens


def without_twins(sequences: list[Sequence]) -> list[Sequence]:
    """Returns those that must be computed. A group's replies often begin alike, and count as one until they part."""
    firsts, distinct = dict[Hashable, Sequence](), list[Sequence]()
    for sequence in sequences:
        sequence.twins, first = [], sequence
        if not sequence.stale:
            key = (sequence.adapter, sequence.request.temperature, sequence.first_read, *sequence.tokens)
            first = firsts.setdefault(key, sequence)
        (distinct if first is sequence or sequence.computed else first.twins).append(sequence)
    return distinct


def advance(batch: list[tuple[Sequence, int]], logits_RV: Tensor) -> None:
    """Gives each sequence, which has just computed that many tokens, what its rows of the logits decide."""
    owners, rows, draws, temperatures = [], list[int](), [], list[float]()
    for sequence, count in batch:
        reads = sequence.reads(count)
        for owner in (sequence, *sequence.twins):
            owners += [owner] * reads
            rows += range(len(temperatures), len(temperatures) + reads)
            draws += owner.draws(reads)
        temperatures += [sequence.request.temperature] * reads
        sequence.computed += count
    if not owners:
        return
    device = logits_RV.device
    if set(temperatures) - {0, 1}:
        logits_RV = logits_RV.float() / torch.tensor([t or 1.0 for t in temperatures], device=device)[:, None]
    logprobs_RV = logits_RV.log_softmax(-1, dtype=torch.float32)
    row_O, uniform_O, chosen_O = (torch.tensor(column, device=device) for column in (rows, *zip(*draws)))
    if any(token < 0 for _, token in draws):
        # Inverting the distribution takes one number from each request's own stream, whatever else is in the batch.
        mass_RV = logprobs_RV.exp().cumsum_(-1)
        mass_OV = mass_RV[row_O] if len(rows) > len(mass_RV) else mass_RV
        sampled_O = torch.searchsorted(mass_OV, uniform_O[:, None] * (1 - 2**-23) * mass_OV[:, -1:], right=True)[:, 0]
        if 0 in temperatures:
            is_greedy_R = torch.tensor(temperatures, device=device) == 0
            sampled_O = torch.where(is_greedy_R[row_O], logprobs_RV.argmax(-1)[row_O], sampled_O)
        chosen_O = torch.where(chosen_O < 0, sampled_O, chosen_O)
    if logprobs_RV[:, 0].isnan().any():
        raise FloatingPointError("the model's logits are not finite")
    for sequence, token, logprob in zip(owners, chosen_O.tolist(), logprobs_RV[row_O, chosen_O].tolist()):
        sequence.accept(token, logprob)
