"""The embedded backend: finished sequences leave the batch, and waiting ones join it, at every step."""

from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor

from abbel_cli.engines.embedded.linear import Adapter, Linears
from abbel_cli.engines.embedded.runners import BatchedRunner, PlainRunner
from abbel_cli.engines.embedded.sequence import Sequence
from abbel_cli.engines.sampler import Request, SampledTokens
from abbel_cli.models.adapters import read_adapter
from abbel_cli.models.machine import Machine
from abbel_cli.models.probe import probe
from abbel_cli.models.rope import hold_rope, short_rope_limit
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError

MAX_SEQUENCES = 128


class EmbeddedBackend:
    def __init__(
        self, source: ModelSource, machine: Machine, cache_tokens: int = 2**16, compile: bool = False, context: int = 0
    ) -> None:
        """Loads the model. `context` is the longest call, which decides LongRoPE's frequencies."""
        self.machine, self.context, self.cache_tokens = machine, source.context, cache_tokens
        self.model = source.load(machine.dtype, machine.device).requires_grad_(False)
        hold_rope(self.model, context)
        if (limit := short_rope_limit(source.config)) and context <= limit:
            self.context = limit
        self._linears, found = Linears(self.model), probe(source)
        self._runner = (
            PlainRunner(self.model, self._linears)
            if found.failure
            else BatchedRunner(self.model, found, self._linears, cache_tokens, compile and machine.device.type == "cpu")
        )
        failure = self._runner.compile_failure
        self.notes = [f"The engine goes on without compiled layers ({failure})."] if failure else []
        if found.failure:
            self.notes.append(
                f"The engine takes {source.name} one call at a time, with no prefix cache ({found.failure}); "
                "sampling takes about four times as long, or more."
            )
        self._adapters: dict[str, Adapter] = {}
        self._sequences: dict[int, Sequence] = {}

    def add(self, key: int, request: Request) -> None:
        self._sequences[key] = Sequence(key, request, self._adapters[request.adapter] if request.adapter else None)

    def abort(self, key: int) -> None:
        if sequence := self._sequences.pop(key, None):
            self._runner.release(sequence)

    @torch.no_grad()
    def step(self) -> dict[int, SampledTokens]:
        running, reserved = list[Sequence](), 0
        for sequence in self._sequences.values():
            reserved += len(sequence.request.prompt) + sequence.request.max_tokens
            if running and (reserved > self.cache_tokens or len(running) == MAX_SEQUENCES):
                break
            running.append(sequence)
        if running:
            self._runner.step(running)
        finished = {sequence.key: sequence.result for sequence in running if sequence.done}
        for key in finished:
            self.abort(key)
        return finished

    def weights(self) -> list[Tensor]:
        return list(self.model.parameters())

    @torch.no_grad()
    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = self.model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor)
        self._linears.refresh()
        for sequence in self._sequences.values():
            sequence.stale = sequence.computed > 0
        self.clear_cache()

    def load_model(self, source: ModelSource) -> None:
        # Through transformers, since some architectures store their weights under other names than they use.
        self.load_weights(source.load(self.machine.dtype, torch.device("cpu")).state_dict().items())

    def load_adapter(self, name: str, folder: Path) -> None:
        matrices = {}
        for module, (down, up) in read_adapter(folder).items():
            linear = self._linears.by_name.get(module)
            if linear is None or module == "lm_head" or linear.weight.shape != (len(up), down.shape[1]):
                raise UserError(f"The adapter {folder} does not fit {module}; it belongs to another base model.")
            matrices[module] = (down.to(linear.weight), up.to(linear.weight))
        self._adapters[name] = Adapter(matrices)

    def drop_adapter(self, name: str) -> None:
        del self._adapters[name]
        self.clear_cache()

    def clear_cache(self) -> None:
        self._runner.clear_cache()

    def sleep(self) -> None:
        """Does nothing: the embedded engine cannot lend its memory."""

    def wake(self) -> None: ...

    def close(self) -> None:
        del self.model, self._linears, self._runner, self._adapters
