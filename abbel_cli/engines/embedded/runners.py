"""One step of a set of sequences: batched in a flat row where the architecture allows, else one by one."""

from collections import defaultdict
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel

from abbel_cli.engines.embedded.decoding import decode
from abbel_cli.engines.embedded.linear import Adapter, Linears
from abbel_cli.engines.embedded.pages import PagedLayout, PagePool, PrefixStore, pages_for
from abbel_cli.engines.embedded.sequence import Sequence, advance, without_twins
from abbel_cli.engines.embedded.snapshots import StateSnapshots
from abbel_cli.engines.sampler import Request
from abbel_cli.models.compiling import compile_failure
from abbel_cli.models.layers import decoder_layers, hidden_states, layer_kinds, run_compiled, run_stock, use_layouts
from abbel_cli.models.memory_plan import STATE_SNAPSHOTS
from abbel_cli.models.probe import Probe
from abbel_cli.util.sequences import common_prefix

_PROMPT_TOKENS_PER_STEP = {"cpu": 768, "mps": 2048, "cuda": 4096}
# A prompt waits a step if that lets it copy this many more tokens from one that is being computed.
_WORTH_WAITING = 8


class PlainRunner:
    """Each sequence goes through the stock model with a cache of its own. Right for any architecture."""

    compile_failure = None

    def __init__(self, model: PreTrainedModel, linears: Linears) -> None:
        self.model, self.linears = model, linears

    def step(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            new = sequence.tokens[sequence.computed :]
            ids = sequence.tokens if sequence.cache is None else new
            self.linears.route([(sequence.adapter, None)] if sequence.adapter else [])
            reads = sequence.reads(len(new))
            inputs = torch.tensor([ids], device=self.model.device)
            output = self.model(input_ids=inputs, use_cache=True, logits_to_keep=reads, **(sequence.cache or {}))
            cache = output.get("cache")
            sequence.cache = None if cache is None else {"cache": cache}
            advance([(sequence, len(new))], output.logits[0, -reads:])

    def release(self, sequence: Sequence) -> None:
        sequence.cache = None

    def clear_cache(self) -> None:
        """Does nothing: sequences share no cache here."""


class BatchedRunner:
    """New prompts and running replies share each pass, and a prompt starts from the longest prefix seen before."""

    def __init__(
        self, model: PreTrainedModel, found: Probe, linears: Linears, cache_tokens: int, compile: bool
    ) -> None:
        use_layouts(model)
        self.model, self.probe, self.linears = model, found, linears
        self.pool, self.prefixes = PagePool(model, found.attention), PrefixStore(pages_for(cache_tokens))
        self.snapshots = StateSnapshots(STATE_SNAPSHOTS) if found.state_bytes else None
        self.compile_failure = compile_failure(self._trial_results) if compile else None
        self.compiled = compile and not self.compile_failure

    @torch.no_grad()
    def _trial_results(self, compile: bool) -> list[Tensor]:
        """Returns the states of some made-up prompts, and of one more token of each, after a layer of each kind."""
        sequences = [
            Sequence(0, Request([n % 200 for n in range(size, 20 + 10 * size)], 1), None) for size in range(12)
        ]
        with ExitStack() as undo:
            # Through many layers, rounding would grow past what a mistake might be.
            for layer in set(decoder_layers(self.model)) - set(layer_kinds(self.model)):
                undo.enter_context(patch.object(layer, "forward", lambda hidden, *_, **__: hidden))
            for sequence in sequences:
                undo.callback(self.pool.release, sequence)
            prompts = self._states([(sequence, len(sequence.tokens) - 1) for sequence in sequences], compile)
            for sequence in sequences:
                sequence.computed = len(sequence.tokens) - 1
            return [prompts, self._states([(sequence, 1) for sequence in sequences], compile)]

    def step(self, sequences: list[Sequence]) -> None:
        passes = defaultdict[Adapter | None, list[tuple[Sequence, int]]](list)
        for sequence, count in self._schedule(without_twins(sequences)):
            passes[None if self.probe.mixes_adapters else sequence.adapter].append((sequence, count))
        for batch in passes.values():
            self._pass(batch)

    def _pass(self, batch: list[tuple[Sequence, int]]) -> None:
        reads, size = list[int](), 0
        for sequence, count in batch:
            size += count
            reads += range(size - sequence.reads(count), size)
        hidden = self._states(batch, self.compiled)
        advance(batch, self.probe.logits(self.model, hidden[reads]) if reads else hidden[:0])
        for sequence, count in batch:
            prompt_done = count > 1 and sequence.computed == len(sequence.request.prompt)
            # A twin that has drawn another token goes on from the prefix cache.
            is_needed = sequence.done or any(twin.tokens[-1] != sequence.tokens[-1] for twin in sequence.twins)
            if (prompt_done or is_needed) and not sequence.stale:
                self.prefixes.add(sequence.adapter, sequence.tokens[: sequence.computed], self.pool.copy_out(sequence))
            if self.snapshots and (is_needed or sequence.computed == sequence.fork) and not sequence.stale:
                self.snapshots.add(sequence)

    def _states(self, batch: list[tuple[Sequence, int]], compile: bool) -> Tensor:
        """Returns the last layer's states of the batch's new tokens."""
        adapted, size = defaultdict[Adapter | None, list[int]](list), 0
        for sequence, count in batch:
            self.pool.cover(sequence, sequence.computed + count)
            adapted[sequence.adapter] += range(size, size := size + count)
        device, mixed = self.model.device, len(adapted) > 1
        self.linears.route(
            [(one, torch.tensor(rows, device=device) if mixed else None) for one, rows in adapted.items() if one]
        )
        compile = compile and not mixed  # Each mix of adapters would be a graph of its own.
        singles = [sequence for sequence, count in batch if count == 1 and compile and not self.snapshots]
        states = [decode(self.model, self.pool, singles)] if singles else []
        if rest := batch[len(singles) :]:
            new = [(s.tokens[place], place) for s, count in rest for place in range(s.computed, s.computed + count)]
            run = run_compiled if compile else run_stock
            ids_N, positions_N = torch.tensor(list(zip(*new)), device=device)
            states.append(hidden_states(self.model, ids_N, positions_N, PagedLayout(self.pool, rest), run))
        return torch.cat(states)

    def _schedule(self, sequences: list[Sequence]) -> list[tuple[Sequence, int]]:
        """Returns the sequences of this pass, each with how many tokens it computes."""
        batch: list[tuple[Sequence, int]] = []
        prompts: list[Sequence] = []
        room = _PROMPT_TOKENS_PER_STEP[self.model.device.type]
        for sequence in sequences:
            if sequence.result.ids and sequence.computed == sequence.first_read and not sequence.request.scored:
                batch.append((sequence, 1))
            elif room and (sequence.computed or self._start(sequence, prompts)):
                stop = sequence.fork if sequence.computed < sequence.fork else len(sequence.tokens)
                count = min(stop - sequence.computed, room)
                batch.append((sequence, count))
                prompts.append(sequence)
                room -= count
        return sorted(batch, key=lambda item: (item[1], item[0].computed))

    def _start(self, sequence: Sequence, under_way: list[Sequence]) -> bool:
        reusable = sequence.tokens[: sequence.first_read]
        shared, pages = self.prefixes.longest(sequence.adapter, reusable)
        if self.snapshots:
            sequence.fork = shared
            shared, sequence.states = self.snapshots.longest(sequence.adapter, reusable[:shared])
        for other in under_way:
            if other.adapter is sequence.adapter and common_prefix(other.tokens, reusable) >= shared + _WORTH_WAITING:
                return False
        self.pool.copy_in(sequence, pages, shared)
        return True

    def release(self, sequence: Sequence) -> None:
        self.pool.release(sequence)

    def clear_cache(self) -> None:
        self.prefixes.clear()
        if self.snapshots:
            self.snapshots.clear()
