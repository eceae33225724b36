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
from abbel_cli.engines.tensor_parallel import TensorParallelBackend
from abbel_cli.engines.vllm import VllmBackend
from abbel_cli.models.machine import Machine
from abbel_cli.models.memory_plan import HELPER_CACHE_SHARE, MemoryPlan
from abbel_cli.models.source import ModelSource
from abbel_cli.util.errors import UserError, require


def choose_engine(wanted: str, machine: Machine, lora_rank: int = 0) -> str:
    serves = not (lora_rank and machine.has_gpu and machine.precision == "fp32")
    if wanted == "auto":
        return "vllm" if machine.has_gpu and serves and importlib.util.find_spec("vllm") else "embedded"
    if wanted == "vllm":
        require("vllm", "vllm")
        if not serves:
            raise UserError("vLLM's LoRA kernels take no fp32; use --engine embedded, or bf16 on a card that has it.")
    return wanted


def engine_notes(wanted: str, machine: Machine, lora_rank: int) -> list[str]:
    """Returns a sentence if a GPU gets the embedded engine unasked."""
    if wanted != "auto" or not machine.has_gpu or choose_engine(wanted, machine, lora_rank) == "vllm":
        return []
    cause = "vLLM's LoRA kernels take no fp32" if choose_engine(wanted, machine) == "vllm" else "vLLM is not installed"
    return [f"{cause}, so the embedded engine samples, which on a GPU is several times slower."]


def split_engine(
    memory_plan: MemoryPlan, kind: str, wanted: int | None, fits: Callable[[MemoryPlan], bool]
) -> MemoryPlan:
    """Spreads the engine over `wanted` ranks, or else over the fewest with which it fits."""
    ranks = memory_plan.machine.ranks.size
    heads = getattr(memory_plan.source.config.get_text_config(), "num_attention_heads", 1)
    possible = [size for size in range(1, ranks + 1) if ranks % size == 0 == heads % size]
    possible = possible if kind == "vllm" else [1]
    if wanted and wanted not in possible:
        raise UserError(
            f"--tensor-parallel needs vLLM, and must divide the {ranks} ranks and the model's {heads} heads; "
            f"here it can be {', '.join(map(str, possible))}."
        )
    options = [replace(memory_plan, tensor_parallel=size) for size in ([wanted] if wanted else possible)]
    return next(filter(fits, options), options[0])


@contextmanager
def open_sampler(
    kind: str, memory_plan: MemoryPlan, context: int, adapters: int = 1, sleeps: bool = False, speculates: bool = False
) -> Iterator[Sampler]:
    """Starts an engine. `context` is the longest prompt and reply; `adapters` is how many may be in use at once."""
    backend: Backend
    if kind == "vllm":
        backend = VllmBackend(memory_plan, context, adapters, sleeps, speculates)
        if memory_plan.tensor_parallel > 1:
            backend = cast(Any, TensorParallelBackend(backend, memory_plan.machine.ranks, memory_plan.tensor_parallel))
    else:
        backend = EmbeddedBackend(
            memory_plan.source,
            memory_plan.machine,
            min(memory_plan.cache // memory_plan.cache_per_token, memory_plan.cache_tokens),
            memory_plan.compile,
            context,
        )
    try:
        yield Sampler(backend, shares_by_time=memory_plan.machine.has_gpu)
    finally:
        backend.close()
        memory_plan.machine.release_memory()


@contextmanager
def open_helper(model: str | ModelSource, machine: Machine | None = None) -> Iterator[LocalEngine]:
    """Starts a further model beside the policy. It is embedded, since a process can hold one vLLM."""
    source = ModelSource.find(model) if isinstance(model, str) else model
    chat = ChatFormat(source.folder, source.name)
    with open_sampler(
        "embedded", MemoryPlan(source, machine or Machine.detect(), cache_share=HELPER_CACHE_SHARE), source.context
    ) as sampler:
        yield LocalEngine(sampler, chat)
