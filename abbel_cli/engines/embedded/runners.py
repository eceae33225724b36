"""One step of a set of sequences: batched in a flat row where the architecture allows, else one by one."""

from collections import defaultdict

import torch
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.linear import Adapter, Routing
from abbel_cli.engines.embedded.pages import PagedLayout, PagePool, pages_for
from abbel_cli.engines.embedded.prefixes import PrefixStore
from abbel_cli.engines.embedded.sequence import Sequence, advance
from abbel_cli.models.attention import hidden_states, use_layouts
from abbel_cli.models.tokens import common_prefix

_PROMPT_TOKENS_PER_STEP = {"cpu": 768, "mps": 2048, "cuda": 4096}
# A prompt waits a step if that lets it copy this many more tokens from one that is being computed.
_WORTH_WAITING = 8


class PlainRunner:
    """Each sequence goes through the stock model with a cache of its own. Right for any architecture."""

    def __init__(self, model: PreTrainedModel, routing: Routing) -> None:
        self.model, self.routing = model, routing

    def step(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            new = sequence.tokens[sequence.computed :]
            ids = sequence.tokens if sequence.cache is None else new
            self.routing.active = [(sequence.adapter, None)] if sequence.adapter else []
            reads = sequence.reads(len(new))
            inputs = torch.tensor([ids], device=self.model.device)
            output = self.model(input_ids=inputs, use_cache=True, logits_to_keep=reads, **(sequence.cache or {}))
            cache = output.get("cache")
            sequence.cache = None if cache is None else {"cache": cache}
            advance([(sequence, len(new))], output.logits[0, -reads:])

    def release(self, sequence: Sequence) -> None:
        sequence.cache = None

    def clear_cache(self) -> None:
        """It shares nothing between sequences."""


class BatchedRunner:
    """New prompts and running replies share each pass, and a prompt starts from the longest prefix seen before."""

    def __init__(self, model: PreTrainedModel, routing: Routing, cache_tokens: int) -> None:
        use_layouts(model)
        self.model, self.routing = model, routing
        self.pool, self.prefixes = PagePool(model), PrefixStore(pages_for(cache_tokens // 2))

    def step(self, sequences: list[Sequence]) -> None:
        batch = self._schedule(sequences)
        ids, positions, reads = list[int](), list[int](), list[int]()
        adapted: dict[Adapter | None, list[int]] = defaultdict(list)
        for sequence, count in batch:
            self.pool.cover(sequence, sequence.computed + count)
            adapted[sequence.adapter] += range(len(ids), len(ids) + count)
            ids += sequence.tokens[sequence.computed : sequence.computed + count]
            positions += range(sequence.computed, sequence.computed + count)
            reads += range(len(ids) - sequence.reads(count), len(ids))
        device = self.model.device
        self.routing.active = [
            (adapter, torch.tensor(rows, device=device) if len(adapted) > 1 else None)
            for adapter, rows in adapted.items()
            if adapter
        ]
        ids_N, positions_N = torch.tensor([ids, positions], device=device)
        hidden = hidden_states(self.model, ids_N, positions_N, PagedLayout(self.pool, batch))
        advance(batch, self.model.lm_head(hidden[reads]) if reads else hidden[:0])
        for sequence, count in batch:
            prompt_done = count > 1 and sequence.computed == len(sequence.request.prompt)
            if (prompt_done or sequence.done) and not sequence.stale:
                self.prefixes.add(sequence.adapter, sequence.tokens[: sequence.computed], self.pool.copy_out(sequence))

    def _schedule(self, sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
        """The sequences of this pass, each with how many tokens it computes."""
        batch: list[tuple[Sequence, int]] = []
        prompts: list[Sequence] = []
        room = _PROMPT_TOKENS_PER_STEP[self.model.device.type]
        for sequence in sequences:
            if sequence.result.ids and not sequence.request.scored:
                batch.append((sequence, 1))
            elif room and (sequence.computed or self._start(sequence, prompts)):
                count = min(len(sequence.tokens) - sequence.computed, room)
                batch.append((sequence, count))
                prompts.append(sequence)
                room -= count
        return sorted(batch, key=lambda item: (item[1], item[0].computed))

    def _start(self, sequence: Sequence, under_way: list[Sequence]) -> bool:
        reusable = sequence.tokens[: sequence.first_read]
        shared, pages = self.prefixes.longest(sequence.adapter, reusable)
        for other in under_way:
            if other.adapter is sequence.adapter and common_prefix(other.tokens, reusable) >= shared + _WORTH_WAITING:
                return False
        self.pool.copy_in(sequence, pages, shared)
        return True

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence)

    def clear_cache(self) -> None:
        self.prefixes.clear()
