"""Micro-batches side by side on a CPU. Cores that share a small operation spend much of it waiting."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from abbel_cli.util.process import undo_after_call

InOrder = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
"""As `map`. The results come in the order of the items, so that sums of them are the same in every run."""


@contextmanager
def threads_per_lane(lanes: int) -> Iterator[None]:
    """Gives each lane its share of the threads. Compiled code is made for a number of them, so compile under it."""
    cores = torch.get_num_threads()
    torch.set_num_threads(max(cores // lanes, 1))
    try:
        yield
    finally:
        torch.set_num_threads(cores)


@contextmanager
def parallel_lanes(lanes: int) -> Iterator[InOrder]:
    if lanes == 1:
        yield map
        return
    threads = ThreadPoolExecutor(lanes, "lane")
    # Reordering the compiler's graphs, or making one, in one thread would hide them from the other.
    reorder = torch._C._dynamo.eval_frame._set_lru_cache  # type: ignore[attr-defined]
    reorder(False)
    undo_after_call(reorder, True)
    with threads_per_lane(lanes), torch.compiler.set_stance("eager_on_recompile"):
        try:
            yield threads.map
        finally:
            threads.shutdown(cancel_futures=True)
