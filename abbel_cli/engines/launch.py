"""Choosing and starting a local engine."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from abbel_cli.engines.chat import ChatFormat
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.local import LocalEngine
from abbel_cli.engines.sampler import Backend, Sampler
from abbel_cli.engines.vllm import VllmBackend
from abbel_cli.errors import require
from abbel_cli.models.budget import Budget
from abbel_cli.models.machine import Machine
from abbel_cli.models.source import ModelSource


def choose_engine(wanted: str, machine: Machine) -> str:
    if wanted == "auto":
        return "vllm" if machine.has_gpu and importlib.util.find_spec("vllm") else "embedded"
    if wanted == "vllm":
        require("vllm", "vllm")
    return wanted


@contextmanager
def open_sampler(kind: str, budget: Budget, context: int, adapters: int = 1, sleeps: bool = False) -> Iterator[Sampler]:
    """`context` is the longest prompt and reply; `adapters` is how many may be in use at once."""
    backend: Backend
    if kind == "vllm":
        backend = VllmBackend(budget, context, adapters, sleeps)
    else:
        backend = EmbeddedBackend(budget.source, budget.machine, budget.cache // budget.cache_per_token)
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
