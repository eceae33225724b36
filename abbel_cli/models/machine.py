"""The device that this process computes on."""

import ctypes
import gc
import platform
from dataclasses import dataclass
from functools import cache

import psutil
import torch

GIB = 2**30
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@dataclass(frozen=True)
class Machine:
    device: torch.device
    dtype: torch.dtype
    """Of arithmetic. The optimizer's weights and state are always fp32."""
    memory: int
    """Without what this process already holds on a GPU, such as an environment's simulator."""
    name: str

    @classmethod
    def detect(cls, precision: str = "auto") -> "Machine":
        if torch.cuda.is_available():
            device = torch.device("cuda", torch.cuda.current_device())
            card = torch.cuda.get_device_properties(device)
            name, memory, fast_bf16 = card.name, card.total_memory - torch.cuda.memory_allocated(), card.major >= 8
        elif torch.backends.mps.is_available():
            device, name, memory, fast_bf16 = (
                torch.device("mps"),
                "Apple GPU",
                torch.mps.recommended_max_memory(),
                False,
            )
        else:
            _keep_freed_memory()
            device, name, memory = (
                torch.device("cpu"),
                f"{torch.get_num_threads()} CPU cores",
                psutil.virtual_memory().total,
            )
            fast_bf16 = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        bf16 = precision == "bf16" or (precision == "auto" and fast_bf16)
        return cls(device, torch.bfloat16 if bf16 else torch.float32, memory, name)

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
        """Free a model that is no longer used. Its modules refer to each other, so counting references will not."""
        gc.collect()
        if self.has_gpu:
            torch.cuda.empty_cache()
        elif _GLIBC:
            _GLIBC.malloc_trim(0)


@cache
def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the kernel, so the next one pays for its page faults again."""
    if _GLIBC:
        trim_threshold, mmap_threshold, arenas = -1, -3, -8
        _GLIBC.mallopt(trim_threshold, -1)
        _GLIBC.mallopt(mmap_threshold, GIB)
        _GLIBC.mallopt(arenas, 1)  # Other threads' arenas do not keep to those limits.
