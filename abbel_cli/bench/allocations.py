"""Measures the tensor memory that some work adds at its peak."""

from collections.abc import Callable
from itertools import accumulate
from typing import TypeVar

import torch

from abbel_cli.models.machine import Machine

T = TypeVar("T")


def with_peak_bytes(machine: Machine, work: Callable[[], T]) -> tuple[T, int]:
    if machine.has_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return work(), torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        result = work()
    events = sorted((e for e in profile.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns())  # type: ignore[union-attr]
    return result, max(accumulate(event.nbytes() for event in events), default=0)
