"""Micro-batches side by side on a CPU. Cores that share a small operation spend much of it waiting."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

InOrder = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""As `map`. The results come in the order of the items, so that sums of them are the same in every run."""


@contextmanager
def cores_of_one(lanes: int) -> Iterator[None]:
    """Compiled code is made for a number of threads, so it must be compiled under this too."""
    cores = torch.get_num_threads()
    torch.set_num_threads(max(cores // lanes, 1))
    try:
        yield
    finally:
        torch.set_num_threads(cores)


@contextmanager
def side_by_side(lanes: int) -> Iterator[InOrder]:
    if lanes == 1:
        yield map
        return
    threads = ThreadPoolExecutor(lanes, "lane")
    # Reordering the compiler's graphs, or making one, in one thread would hide them from the other.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    with cores_of_one(lanes), torch.compiler.set_stance("eager_on_recompile"):
        try:
            yield threads.map
        finally:
            threads.shutdown(cancel_futures=True)
