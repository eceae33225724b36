"""The device that this process computes on, and the timing of work on it."""

import gc
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

import psutil
import torch

from abbel_cli.cpu.allocator import return_freed_memory
from abbel_cli.distributed.ranks import RankGroup

GIB = 2**30
# A container's limit, and the line of its statistics that counts what cannot be dropped, in cgroups 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)


def free_host_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns the bytes that this process may still take, within any container's limit."""
    free = psutil.virtual_memory().available
    for limit, statistics, held in _CGROUP_FILES:
        with suppress(OSError, ValueError, KeyError):  # There is no such file, or its limit is "max".
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
            free = min(free, int((cgroup / limit).read_text()) - int(counts[held]))
    return free


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    """The dtype of forward and backward passes. The optimizer's weights and state are always fp32."""
    memory: int
    """What is free: without what other processes hold, or this one does for an environment's simulator."""
    name: str
    ranks: RankGroup = field(default_factory=RankGroup, compare=False)

    @classmethod
    def detect(cls, precision: str = "auto", ranks: RankGroup | None = None) -> "Machine":
        """Describes this process's device. If `ranks` are given, all must call it together."""
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            card = torch.cuda.get_device_properties(device)
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            name, memory, fast_bf16 = card.name, torch.cuda.mem_get_info(device)[0] + cached, card.major >= 8
        elif torch.backends.mps.is_available():
            device, name, fast_bf16 = torch.device("mps"), "Apple GPU", False
            memory = torch.mps.recommended_max_memory()
        else:
            device, name = torch.device("cpu"), f"{torch.get_num_threads()} CPU cores"
            memory = free_host_memory()
            fast_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        bf16 = precision == "bf16" or (precision == "auto" and fast_bf16)
        ranks = ranks or RankGroup()
        # All ranks must make one plan.
        return cls(device, torch.bfloat16 if bf16 else torch.float32, min(ranks.all_gather(memory)), name, ranks)

    @property
    def has_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def capacity(self) -> int:
        """All the device's memory, free or not."""
        return torch.cuda.mem_get_info(self.device)[1] if self.has_gpu else psutil.virtual_memory().total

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
