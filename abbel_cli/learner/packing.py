"""Packs calls as prefix trees, so that tokens which several calls start with are computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from abbel_cli.core.records import Tokens
from abbel_cli.util.sequences import common_prefix

# Starting a new micro-batch computes a row's shared prefix again, so a row that nearly fills one alone may overflow.
_OVERFLOW = 1.25


@dataclass(frozen=True)
class TrainingSample:
    """One call, and the advantage that each of its sampled tokens gets."""

    tokens: Tokens
    advantage: float
    weight: float = 1.0
    """Scales its tokens' share of the mean loss."""
    old_logprobs: list[float] = field(default_factory=list, compare=False)
    """Those of its trained tokens before the step's first update, which fills them in if more updates follow."""

    @property
    def trained(self) -> int:
        return len(self.tokens.reply) - len(self.tokens.inserted)

    @property
    def inputs(self) -> list[int]:
        """All the tokens but the last, which is only ever a target."""
        return (self.tokens.prompt + self.tokens.reply)[:-1]


@dataclass(frozen=True)
class Targets:
    """One entry for each trained token of each row. Entries of different rows may share their logits."""

    read: Tensor
    """Which row of the logits predicts it, in rising order."""
    token: Tensor
    advantage: Tensor
    sampled_logprob: Tensor
    sequence: Tensor
    weight: Tensor
    old_logprob: Tensor
    """NaN in the first update."""

    def __getitem__(self, entries: slice) -> "Targets":
        return Targets(*(column[entries] for column in vars(self).values()))


@dataclass(frozen=True)
class PrefixTree:
    """A micro-batch in depth-first order: token k is an ancestor of token q exactly when k <= q < end[k]."""

    ids: Tensor
    positions: Tensor
    end: Tensor
    reads: Tensor
    """The tokens whose logits are needed."""
    targets: Targets
    branches: list[tuple[int, np.ndarray]]
    """Each unbroken run of tokens: its length, and the path from the root to its last token."""
    samples: list[TrainingSample]
    prefix: int = 0
    """This many tokens at its start were computed by an earlier pass. They are keys here, and no queries."""

    def __len__(self) -> int:
        """Returns the tokens to compute."""
        return len(self.ids) - self.prefix


def shared_prompt(samples: Sequence[TrainingSample]) -> list[int]:
    """Returns the tokens that all rows start with, short of any whose logits are needed."""
    prompts = [sample.tokens.prompt[:-1] for sample in samples]
    first, last = min(prompts, default=[]), max(prompts, default=[])
    return first[: common_prefix(first, last)]


def chain(ids: list[int], device: torch.device) -> PrefixTree:
    """Returns a tree of these tokens alone."""
    return next(pack([TrainingSample(Tokens(ids, [0], []), 0.0)], len(ids), device))


def pack(
    samples: Sequence[TrainingSample], budget: int, device: torch.device, share: bool = True, prefix: int = 0
) -> Iterator[PrefixTree]:
    """Yields trees of about `budget` tokens. Rows merge only on an exact match of ids; without `share`, not at all."""
    builder = _Builder()
    for inputs, sample in sorted(
        ((sample.inputs, sample) for sample in samples if sample.trained), key=lambda item: item[0]
    ):
        size = len(builder.ids) + len(inputs) - common_prefix(builder.last, inputs)
        if builder.ids and (not share or size > max(budget + prefix, _OVERFLOW * len(inputs))):
            yield builder.finish(device, prefix)
            builder = _Builder()
        builder.add(inputs, sample)
    if builder.ids:
        yield builder.finish(device, prefix)


def partition(samples: Sequence[TrainingSample], parts: int) -> list[Sequence[TrainingSample]]:
    """Parts with about equal numbers of tokens to compute. Rows that share a prefix stay together."""
    if parts == 1:
        return [samples]
    ordered = sorted(samples, key=lambda sample: sample.inputs)
    inputs = [sample.inputs for sample in ordered]
    new = np.array([len(own) - common_prefix(before, own) for before, own in zip([[], *inputs], inputs)])
    middles = new.cumsum() - new / 2
    edges = [0, *np.searchsorted(middles, new.sum() * np.arange(1, parts) / parts), len(samples)]
    return [ordered[start:stop] for start, stop in pairwise(edges)]


class _Builder:
    """Takes rows in sorted order, where each shares the most with the one before it."""

    def __init__(self) -> None:
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.last: list[int] = []
        self.path = np.zeros(0, dtype=np.int64)
        self.branches: list[tuple[int, np.ndarray]] = []
        self.samples: list[TrainingSample] = []
        self.entries: list[tuple[np.ndarray, ...]] = []

    def add(self, inputs: list[int], sample: TrainingSample) -> None:
        shared = common_prefix(self.last, inputs)
        new = len(inputs) - shared
        self.path = np.concatenate([self.path[:shared], np.arange(len(self.ids), len(self.ids) + new)])
        extended = self.branches.pop()[0] if self.branches and shared == len(self.last) else 0
        self.branches.append((extended + new, self.path))
        self.ids += inputs[shared:]
        self.positions += range(shared, len(inputs))
        self.last = inputs
        tokens = sample.tokens
        sampled = np.array(tokens.logprobs or [0.0] * len(tokens.reply), dtype=np.float32)
        advantage = np.full(len(tokens.reply), sample.advantage, dtype=np.float32)
        sequence = np.full(len(tokens.reply), len(self.entries))
        weight = np.full(len(tokens.reply), sample.weight, dtype=np.float32)
        columns = (self.path[len(tokens.prompt) - 1 :], np.array(tokens.reply), advantage, sampled, sequence, weight)
        old = np.array(sample.old_logprobs or [np.nan] * sample.trained, dtype=np.float32)
        self.entries.append((*(np.delete(column, tokens.inserted) for column in columns), old))
        self.samples.append(sample)

    def finish(self, device: torch.device, prefix: int) -> PrefixTree:
        end = np.zeros(len(self.ids), dtype=np.int64)
        for _, path in self.branches:
            end[path] = path[-1] + 1
        node, *columns = (np.concatenate(column) for column in zip(*self.entries))
        order = np.argsort(node, kind="stable")
        reads, read = np.unique(node[order], return_inverse=True)

        def tensor(values: list[int] | np.ndarray) -> Tensor:
            return torch.as_tensor(values, device=device)

        targets = Targets(tensor(read), *(tensor(column[order]) for column in columns))
        return PrefixTree(
            tensor(self.ids),
            tensor(self.positions),
            tensor(end),
            tensor(reads),
            targets,
            self.branches,
            self.samples,
            prefix,
        )
