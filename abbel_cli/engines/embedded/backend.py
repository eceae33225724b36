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
from abbel_cli.models.layers import is_packable
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError

MAX_SEQUENCES = 128


class EmbeddedBackend:
    def __init__(self, source: ModelSource, machine: Machine, cache_tokens: int = 2**16, compile: bool = False) -> None:
        self.machine, self.context, self.cache_tokens = machine, source.context, cache_tokens
        self.model = source.load(machine.dtype, machine.device).requires_grad_(False)
        self._linears = Linears(self.model)
        self._runner = (
            BatchedRunner(self.model, self._linears, cache_tokens, compile and machine.device.type == "cpu")
            if is_packable(source.config)
            else PlainRunner(self.model, self._linears)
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
