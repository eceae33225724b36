"""The device that this process computes on, and the timing of work on it."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import perf_counter

import psutil
import torch

from abbel_cli.cpu.allocator import return_freed_memory
from abbel_cli.distributed.ranks import RankGroup

GIB = 2**30


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    """The dtype of forward and backward passes. The optimizer's weights and state are always fp32."""
    memory: int
    """Without what this process already holds on a GPU, such as an environment's simulator."""
    name: str
    ranks: RankGroup = field(default_factory=RankGroup, compare=False)

    @classmethod
    def detect(cls, precision: str = "auto", ranks: RankGroup | None = None) -> "Machine":
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            card = torch.cuda.get_device_properties(device)
            name, memory, fast_bf16 = card.name, card.total_memory - torch.cuda.memory_allocated(), card.major >= 8
        elif torch.backends.mps.is_available():
            device, name, fast_bf16 = torch.device("mps"), "Apple GPU", False
            memory = torch.mps.recommended_max_memory()
        else:
            device, name = torch.device("cpu"), f"{torch.get_num_threads()} CPU cores"
            memory = psutil.virtual_memory().total
            fast_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        bf16 = precision == "bf16" or (precision == "auto" and fast_bf16)
        return cls(device, torch.bfloat16 if bf16 else torch.float32, memory, name, ranks or RankGroup())

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def precision(self) -> str:
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def release_memory(self) -> None:
        """Frees a model that is no longer used. Its modules refer to each other, so counting references will not."""
        gc.collect()
        if self.has_gpu:
            torch.cuda.empty_cache()
        else:
            return_freed_memory()


class Stopwatch:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.seconds = machine, defaultdict[str, float](float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = perf_counter()
        yield
        self.machine.synchronize()
        self.seconds[f"{phase}_s"] += perf_counter() - began

    def result(self) -> dict[str, float]:
        return {**self.seconds, "step_s": sum(self.seconds.values())}
