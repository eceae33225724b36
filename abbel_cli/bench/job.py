"""One `abbel bench`."""

import resource
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from abbel_cli.bench.floor import Peaks, decoding_bytes, update_flops
from abbel_cli.bench.replay import replay_steps
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.bench.workload import PlannedEpisode, lock_step
from abbel_cli.engines.launch import choose_engine
from abbel_cli.models.budget import Budget
from abbel_cli.models.defaults import default_model, random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.progress import Progress
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.plan import check_fit, default_rank, training_budget
from abbel_cli.training.stack import open_stack

_SHOWN = ("rollout_s", "sync_s", "update_s", "step_s", "batch_tokens", "computed_tokens", "logprob_gap")


@dataclass(frozen=True)
class Rig:
    """What is being timed."""

    options: BenchSettings
    budget: Budget
    engine: str
    settings: TrainSettings

    @property
    def size(self) -> tuple[int, int]:
        """Episodes and attempts: the paper's step on a GPU, and about an eighth of its calls elsewhere."""
        episodes, attempts = (32, 12) if self.budget.machine.has_gpu else (16, 3)
        return self.options.episodes or episodes, self.options.max_attempts or attempts

    def work(self, step: int) -> list[PlannedEpisode]:
        return lock_step(self.options.seed + step, self.budget.source.config.get_text_config().vocab_size, *self.size)

    def warm_up(self) -> list[PlannedEpisode]:
        """A small step that is not timed, so that kernels are compiled and memory has grown to its full size."""
        return lock_step(-1, self.budget.source.config.get_text_config().vocab_size, min(self.size[0], 16), 1)

    def describe(self) -> dict[str, Any]:
        machine = self.budget.machine
        about = {"model": self.budget.source.name, "machine": machine.name, "precision": machine.precision}
        return {
            **about,
            "engine": self.engine,
            "lora_rank": self.budget.lora_rank,
            **dict(zip(("episodes", "max_attempts"), self.size)),
        }


@contextmanager
def open_rig(options: BenchSettings) -> Iterator[Rig]:
    machine = Machine.detect(options.precision)
    tasks = max((options.episodes or 32) // 2, 1)
    settings = TrainSettings(
        lr=1e-6, max_prompt_tokens=512, tasks_per_step=tasks, compile=options.compile, staleness=options.staleness
    )
    with TemporaryDirectory(prefix="abbel-") as folder:
        source = (
            random_model(options.shape, Path(folder))
            if options.shape
            else ModelSource.find(options.model or default_model(machine))
        )
        rank = default_rank(source, machine, settings) if options.lora_rank is None else options.lora_rank
        budget = training_budget(source, machine, settings, rank)
        check_fit(budget)
        yield Rig(options, budget, choose_engine(options.engine, machine), settings)


async def time_steps(rig: Rig, works: Sequence[list[PlannedEpisode]], progress: Progress) -> list[dict[str, Any]]:
    """Each step's figures, on a stack that is loaded for them."""
    progress.begin("Loading the model")
    with open_stack(rig.engine, rig.budget, rig.settings) as stack:
        stack.sync()
        await anext(replay_steps(stack, [rig.warm_up()]))
        progress.begin("Timing", len(works))
        steps: list[dict[str, Any]] = []
        about = {"attention": stack.learner.policy.attention, "compiled": stack.learner.policy.compiled}
        async for seconds, update in replay_steps(stack, works, rig.settings.staleness):
            least = {"flops": update_flops(rig.budget, update), "bytes": decoding_bytes(rig.budget, works[len(steps)])}
            steps.append({**about, **seconds, **asdict(update), **least})
            progress.advance(step_s=seconds["step_s"])
    return steps


def summarize(rig: Rig, steps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    mean = {name: fmean(step[name] or 0 for step in steps) for name in (*_SHOWN, "trained_tokens", "flops", "bytes")}
    memory, peaks = peak_memory(rig.budget.machine), Peaks.of(rig.budget.machine)
    floors = {"rollout_floor_s": mean["bytes"] / peaks.bytes_per_s, "update_floor_s": mean["flops"] / peaks.flops}
    return {
        **{name: steps[0][name] for name in ("attention", "compiled")},
        **{name: mean[name] for name in _SHOWN},
        "tokens_per_s": mean["batch_tokens"] / mean["step_s"],
        "sampled_tokens_per_s": mean["trained_tokens"] / mean["rollout_s"],
        **floors,
        "step_over_floor": mean["step_s"] / sum(floors.values()),
        "update_mfu": floors["update_floor_s"] / mean["update_s"],
        "peak_tflops": peaks.flops / 1e12,
        "peak_tflops_from": peaks.basis,
        "peak_memory_gib": memory / GIB,
    }


async def bench(options: BenchSettings, progress: Progress) -> dict[str, Any]:
    with open_rig(options) as rig:
        steps = await time_steps(rig, [rig.work(step) for step in range(options.steps)], progress)
        return {**rig.describe(), **summarize(rig, steps)}


def peak_memory(machine: Machine) -> int:
    if machine.has_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
