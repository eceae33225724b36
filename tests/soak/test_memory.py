from pathlib import Path
from statistics import median

import psutil
import pytest

from tests.soak.processes import command


@pytest.mark.parametrize(
    "options", [[], ["--lora-rank", 4, "--grader", "domain", "--staleness", 1]], ids=["all", "lora"]
)
def test_memory_stays_flat(tiny, soak, monkeypatch, options):
    """torch's caches of CPU kernels take hundreds of steps to fill. They are made small, so that a leak shows."""
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        monkeypatch.setenv(cache, "16")
    steps = 500 if soak else 30
    flags = ["--model", tiny().folder, "--precision", "fp32", "--warm-start-steps", 30, "--warm-start-lr", 0.02]
    flags += ["--steps", steps + 1, "--tasks-per-step", 4, "--kl-coef", 0.01, "--save-every", 10, "--eval-every", 20]
    process, held = command("train", "demo", *flags, "--eval-episodes", 8, *options, "--out", "run"), []
    watched = psutil.Process(process.pid)
    for step in range(1, steps + 1):
        assert process.until(Path(f"run/episodes/step_{step}.jsonl").exists), process.output
        held.append((watched.memory_info().rss / 2**20, watched.num_fds(), watched.num_threads()))
    assert process.wait() == 0
    early, late = ([median(column) for column in zip(*part)] for part in (held[steps // 2 :][:10], held[-10:]))
    print(f"MiB, open files and threads: {early} at step {steps // 2}, {late} at step {steps}")
    assert late[0] < 1.02 * early[0] and late[1] <= early[1] + 2 and late[2] <= early[2] + 2
