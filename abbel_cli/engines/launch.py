"""Choosing and starting a local engine."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.local import LocalEngine
from abbel_cli.engines.sampler import Backend, Sampler
from abbel_cli.engines.vllm import VllmBackend
from abbel_cli.errors import UserError, require
from abbel_cli.models.budget import Budget
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.ranks.mirror import Mirror
from abbel_cli.ranks.world import WORLD


def choose_engine(wanted: str, machine: Machine) -> str:
    if wanted == "auto":
        return "vllm" if machine.has_gpu and importlib.util.find_spec("vllm") else "embedded"
    if wanted == "vllm":
        require("vllm", "vllm")
    return wanted


def split_engine(budget: Budget, kind: str, wanted: int | None, fits: Callable[[Budget], bool]) -> Budget:
    """The budget with the engine spread over `wanted` ranks, or else over the fewest with which it fits."""
    heads = getattr(budget.source.config.get_text_config(), "num_attention_heads", 1)
    possible = [size for size in range(1, WORLD.size + 1) if WORLD.size % size == 0 == heads % size]
    possible = possible if kind == "vllm" else [1]
    if wanted and wanted not in possible:
        raise UserError(
            f"--tensor-parallel needs vLLM, and must divide the {WORLD.size} ranks and the model's {heads} heads; "
            f"here it can be {', '.join(map(str, possible))}."
        )
    options = [replace(budget, tensor_parallel=size) for size in ([wanted] if wanted else possible)]
    return next(filter(fits, options), options[0])


@contextmanager
def open_sampler(kind: str, budget: Budget, context: int, adapters: int = 1, sleeps: bool = False) -> Iterator[Sampler]:
    """`context` is the longest prompt and reply; `adapters` is how many may be in use at once."""
    backend: Backend
    if kind == "vllm":
        backend = VllmBackend(budget, context, adapters, sleeps)
        if budget.tensor_parallel > 1:
            backend = cast(Any, Mirror(backend, budget.tensor_parallel))
    else:
        backend = EmbeddedBackend(budget.source, budget.machine, budget.cache // budget.cache_per_token, budget.compile)
    try:
        yield Sampler(backend)
    finally:
        backend.close()
        budget.machine.release_memory()


@contextmanager
def open_helper(model: str | ModelSource, machine: Machine | None = None) -> Iterator[LocalEngine]:
    """A further model beside the policy. It is embedded, since a process can hold one vLLM."""
    source = ModelSource.find(model) if isinstance(model, str) else model
    chat = ChatFormat(source.folder, source.name)
    with open_sampler(
        "embedded", Budget(source, machine or Machine.detect(), cache_share=0.05), source.context
    ) as sampler:
        yield LocalEngine(sampler, chat)
