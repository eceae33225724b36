"""What the update needs for activations and logits, against TRL's. The last line printed is JSON.

Each figure is the most memory in use during the passes, less what is in use after them: weights, gradients and caches.
On a CPU, where torch keeps no such count, glibc's is sampled.
"""

import ctypes
import json
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from abbel_cli.bench.job import open_bench
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.commands.options import app_for
from abbel_cli.core.records import Tokens
from abbel_cli.core.schema import validate
from abbel_cli.learner.learner import build_learner
from abbel_cli.learner.objective import Objective
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.training.losses import clipped
from benchmarks.trl_peer import ROWS_PER_PASS, group_step, trl_step


class _Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def in_use() -> int:
    (report := ctypes.CDLL(None).mallinfo2).restype = _Heap
    counts = report().counts
    return counts[4] + counts[7]  # Mapped blocks, and those on the heap.


@contextmanager
def watching(machine: Machine, peaks: list[float]) -> Iterator[None]:
    if machine.has_gpu:
        torch.cuda.reset_peak_memory_stats()
        yield
        peaks.append((torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / GIB)
        return
    seen, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.01):
            seen.append(in_use())

    (sampler := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    peaks.append((max(seen) - in_use()) / GIB)


def memory(*, flags: Mapping[str, Any]) -> None:
    """Give abbel the calls of one of TRL's passes, and then as many tokens as those hold before prefixes are shared."""
    with open_bench(validate(BenchSettings, flags)) as setup:
        machine, theirs, ours = setup.memory_plan.machine, list[float](), list[float]()
        work = group_step(setup.options.seed, setup.size[0])
        calls = [episode.calls[0] for episode in work]
        rows = [TrainingSample(Tokens(call.prompt, [n] * call.reply_tokens, []), 1.0) for n, call in enumerate(calls)]
        count = ROWS_PER_PASS[machine.device.type]
        tokens = count * max(len(row.inputs) + 1 for row in rows)
        settings = setup.settings.model_copy(update={"micro_batch_tokens": tokens})
        learner = build_learner(setup.memory_plan, settings, Objective(clipped, kl_coef=0.01), sleeps=True)
        learner.backward(rows[:1])
        longest = sorted(rows[:8], key=lambda row: -row.trained)[:count] if count < 8 else rows[:count]
        for batch in (longest, rows):
            with watching(machine, ours):
                learner.accumulator.add_gradient(batch, 1.0)
        del learner
        machine.release_memory()
        trl_step(setup.memory_plan, [], work, lambda: watching(machine, theirs))
    trl = max(theirs[1:])  # Its first pass also samples, and makes the gradients.
    figures = {"tokens_per_pass": tokens, "trl_gib": trl, "same_calls_gib": ours[0], "same_tokens_gib": ours[1]}
    print(json.dumps({**figures, "same_calls_ratio": ours[0] / trl, "same_tokens_ratio": ours[1] / trl}))


if __name__ == "__main__":
    app_for(memory, BenchSettings, hide=["steps", "staleness", "max_attempts"])()
