"""Tunes glibc's allocator for tensors in main memory."""

import ctypes
import os
import platform
import shutil

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8


def keep_freed_memory() -> None:
    """Stops glibc from handing each large freed tensor back to the kernel. It cannot be undone."""
    if _GLIBC and not shutil.which("nvidia-smi"):
        _GLIBC.mallopt(_TRIM_THRESHOLD, -1)
        _GLIBC.mallopt(_MMAP_THRESHOLD, 2**30)
        _GLIBC.mallopt(_ARENA_MAX, 1)  # Other threads' arenas do not keep to those limits.
        # oneDNN keeps a kernel for each shape that it has met. Scattered over the heap, they pin the gaps between them.
        for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(cache, "64")


def return_freed_memory() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
