"""One `abbel bench`."""

import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from abbel_cli.bench.replay import replay_step
from abbel_cli.bench.settings import BenchSettings
from abbel_cli.bench.workload import PlannedEpisode, lock_step
from abbel_cli.engines.launch import choose_engine
from abbel_cli.models.budget import Budget
from abbel_cli.models.defaults import default_model, random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.progress import Progress
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.learner import Update
from abbel_cli.training.plan import check_fit, default_rank, training_budget
from abbel_cli.training.stack import open_stack

# The makers' dense bf16 figures, in TFLOP/s. The first name that a card's holds is taken.
_RATED = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
}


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
        """A small step that is not timed, so that kernels are compiled and the optimizer's state exists."""
        return lock_step(-1, self.budget.source.config.get_text_config().vocab_size, min(self.size[0], 6), 1)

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
    settings = TrainSettings(lr=1e-6, max_prompt_tokens=512, tasks_per_step=max((options.episodes or 32) // 2, 1))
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


async def bench(options: BenchSettings, progress: Progress) -> dict[str, Any]:
    progress.begin("Loading the model")
    with open_rig(options) as rig, open_stack(rig.engine, rig.budget, rig.settings) as stack:
        machine = rig.budget.machine
        stack.sync()
        await replay_step(stack, rig.warm_up())
        progress.begin("Timing", options.steps)
        steps = []
        for step in range(options.steps):
            seconds, update = await replay_step(stack, rig.work(step))
            steps.append({**seconds, **asdict(update), "update_flops": update_flops(rig.budget, update)})
            progress.advance(step_s=seconds["step_s"])
        mean = {name: fmean(step[name] or 0 for step in steps) for name in steps[0]}
        memory, (peak, basis) = peak_memory(machine), peak_flops(machine)
        return {
            **rig.describe(),
            "attention": stack.learner.policy.attention,
            **{name: mean[name] for name in (*seconds, "batch_tokens", "computed_tokens", "logprob_gap")},
            "tokens_per_s": mean["batch_tokens"] / mean["step_s"],
            "sampled_tokens_per_s": mean["trained_tokens"] / mean["rollout_s"],
            "update_mfu": mean["update_flops"] / mean["update_s"] / peak,
            "peak_tflops": peak / 1e12,
            "peak_tflops_from": basis,
            "peak_memory_gib": memory / GIB,
        }


def update_flops(budget: Budget, update: Update) -> float:
    """The linear layers' work on the tokens really computed: the reference pass, forward and backward.

    Attention and adapters are left out, so this errs low. Frozen weights need no gradient of their own.
    """
    config = budget.source.config.get_text_config()
    head = config.vocab_size * config.hidden_size
    body = budget.source.parameters - head * (1 if config.tie_word_embeddings else 2)
    return 2 * (body * update.computed_tokens + head * update.trained_tokens) * (3 if budget.lora_rank else 4)


def peak_flops(machine: Machine) -> tuple[float, str]:
    rated = next((tflops for name, tflops in _RATED.items() if name in machine.name), None)
    if rated and machine.precision == "bf16":
        return rated * 1e12, "the card's rating"
    size = 8192 if machine.has_gpu else 1024
    matrix = torch.randn(size, size, device=machine.device).to(machine.dtype)

    def once() -> float:
        began = perf_counter()
        matrix @ matrix
        machine.synchronize()
        return perf_counter() - began

    return 2 * size**3 / min(once() for _ in range(20)), "the best of 20 matrix products"


def peak_memory(machine: Machine) -> int:
    if machine.has_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
