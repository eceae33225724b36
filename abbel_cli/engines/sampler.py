"""Turns a backend that advances one step at a time into requests that each finish alone."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from abbel_cli.util.errors import AbbelError, first_line

if TYPE_CHECKING:
    from torch import Tensor

    from abbel_cli.models.source import ModelSource

# Turns of the event loop that episodes get after a step, so that their next calls join the very next one.
_SETTLE_TURNS = 8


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

    def add(self, key: int, request: Request) -> None: ...

    def abort(self, key: int) -> None: ...

    def step(self) -> dict[int, SampledTokens]:
        """Advances every request a little, and returns those that finished."""
        ...

    def load_weights(self, weights: Iterable[tuple[str, "Tensor"]]) -> None: ...

    def load_model(self, source: "ModelSource") -> None:
        """Takes the weights of a saved model of the same shape."""
        ...

    def load_adapter(self, name: str, folder: Path) -> None:
        """Serves a PEFT LoRA adapter under a name that is not in use. The folder must stay until it is dropped."""
        ...

    def drop_adapter(self, name: str) -> None: ...

    def clear_cache(self) -> None: ...

    def sleep(self) -> None:
        """Lends memory to the learner, until `wake`."""

    def wake(self) -> None: ...

    def close(self) -> None: ...


class Sampler:
    """Drives a backend from the event loop for as long as any request waits."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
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
        try:
            while True:
                for _ in range(_SETTLE_TURNS):
                    await asyncio.sleep(0)
                if not self._waiting:
                    return
                for key, completion in self.backend.step().items():
                    if (future := self._waiting.pop(key, None)) and not future.done():
                        future.set_result(completion)
        except Exception as error:
            failure = AbbelError(f"The engine failed: {first_line(error)}")
            failure.__cause__ = error
            for future in self._waiting.values():
                if not future.done():
                    future.set_exception(failure)
            self._waiting.clear()
