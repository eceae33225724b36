"""Turns a backend that advances one step at a time into requests that each finish alone."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

from abbel_cli.util.errors import AbbelError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from abbel_cli.models.source import ModelSource

# Turns of the event loop that episodes get after a step, so that their next calls join the very next one.
_SETTLE_TURNS = 8
_BUSY = WeakKeyDictionary[asyncio.AbstractEventLoop, dict["Sampler", float]]()
"""The seconds for which each sampler with work has had the device. The one that has had the least goes next."""


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    seed: int = 0
    temperature: float = 1.0
    stop_ids: frozenset[int] = frozenset()
    adapter: str | None = None
    scored: int = 0
    """If set, nothing is sampled: the result is the log-probabilities of the prompt's last `scored` tokens."""


@dataclass
class SampledTokens:
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


class Backend(Protocol):
    """Token ids in and out. After any change of weights, nothing computed under the old ones is reused."""

    context: int
    notes: list[str]
    """Each slower path that it has had to take."""

    def add(self, key: int, request: Request) -> None: ...

    def abort(self, key: int) -> None: ...

    def step(self) -> dict[int, SampledTokens]:
        """Advances every request a little, and returns those that finished."""
        ...

    def weights(self) -> list["Tensor"]:
        """Returns its own tensors, in its own layout, for a learner to read. It must not sleep while they are held."""
        ...

    def load_weights(self, weights: Iterable[tuple[str, "Tensor"]]) -> None:
        """Takes weights under the names of transformers' modules."""
        ...

    def load_model(self, source: "ModelSource") -> None:
        """Takes the weights of a saved model of the same shape."""
        ...

    def load_adapter(self, name: str, folder: Path) -> None:
        """Serves a PEFT LoRA adapter under a name that is not in use. The folder must stay until it is dropped."""
        ...

    def drop_adapter(self, name: str) -> None: ...

    def clear_cache(self) -> None: ...

    def sleep(self) -> None:
        """Lends memory to the learner, until `wake`. One that serves no adapters may need `load_weights` then."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Sampler:
    """Drives a backend from the event loop for as long as any request waits."""

    def __init__(self, backend: Backend, shares_by_time: bool = False) -> None:
        """Samplers on one loop take turns, which is repeatable. With `shares_by_time` they get equal time instead."""
        self.backend, self.shares_by_time = backend, shares_by_time
        self._waiting: dict[int, asyncio.Future[SampledTokens]] = {}
        self._keys = count()
        self._pump: asyncio.Task[None] | None = None

    async def complete(self, request: Request) -> SampledTokens:
        key = next(self._keys)
        self.backend.add(key, request)
        future = self._waiting[key] = asyncio.get_running_loop().create_future()
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        try:
            return await future
        finally:
            if self._waiting.pop(key, None):
                self.backend.abort(key)

    async def _run(self) -> None:
        busy = _BUSY.setdefault(asyncio.get_running_loop(), {}) if self.shares_by_time else {}
        busy[self] = min(busy.values(), default=0.0)
        try:
            while True:
                for _ in range(_SETTLE_TURNS):
                    await asyncio.sleep(0)
                if not self._waiting:
                    return
                if busy[self] > min(busy.values()):
                    continue
                began, finished = perf_counter(), self.backend.step()
                busy[self] += perf_counter() - began
                for key, completion in finished.items():
                    if (future := self._waiting.pop(key, None)) and not future.done():
                        future.set_result(completion)
        except Exception as error:
            failure = AbbelError(f"The engine failed: {first_line(error)}")
            failure.__cause__ = error
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(failure)
            self._waiting.clear()
        finally:
            del busy[self]
