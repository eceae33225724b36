"""One `abbel bench`: times steps, beside the least time that bandwidth and arithmetic allow."""

import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from abbel_cli.bench.settings import BenchSettings
from abbel_cli.bench.workload import PlannedEpisode, lock_step, replay_steps
from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.engines.launch import choose_engine
from abbel_cli.learner.hybrid_engine import open_hybrid_engine
from abbel_cli.learner.learner import Update
from abbel_cli.models.defaults import default_model, random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.plan import check_fit, default_rank, path_notes, training_memory
from abbel_cli.util.progress import Progress

_SHOWN = ("rollout_s", "sync_s", "update_s", "step_s", "batch_tokens", "computed_tokens", "logprob_gap")


# The makers' dense bf16 TFLOP/s, and TB/s. The first name that a card's holds is taken.
_RATED = {
    "H100 PCIe": (756, 2.0),
    "H100 NVL": (835, 3.9),
    "H200 NVL": (835, 4.8),
    "H100": (989, 3.35),
    "H200": (989, 4.8),
    "B200": (2250, 8.0),
    "A100": (312, 2.0),
    "L40S": (362, 0.86),
}


@dataclass(frozen=True)
class Peaks:
    flops: float
    bytes_per_s: float
    basis: str

    @classmethod
    def of(cls, machine: Machine) -> "Peaks":
        rated = next((figures for name, figures in _RATED.items() if name in machine.name), None)
        if rated and machine.precision == "bf16":
            return cls(rated[0] * 1e12, rated[1] * 1e12, "the card's rating")
        size = 8192 if machine.has_gpu else 1024
        matrix, block = torch.randn(size, size).to(machine.device, machine.dtype), torch.rand(2**27).to(machine.device)

        def best(work: Callable[[], object]) -> float:
            def once() -> float:
                began = perf_counter()
                work()
                machine.synchronize()
                return perf_counter() - began

            return min(once() for _ in range(20))

        return cls(2 * size**3 / best(lambda: matrix @ matrix), block.nbytes / best(block.sum), "the best of 20 trials")


def update_flops(memory_plan: MemoryPlan, update: Update) -> float:
    """Returns the linear layers' work on the tokens really computed: the reference pass, forward and backward.

    Attention and adapters are left out, so this errs low. Frozen weights need no gradient of their own.
    """
    config = memory_plan.source.config.get_text_config()
    head = config.vocab_size * config.hidden_size
    body = memory_plan.source.parameters - head * (1 if config.tie_word_embeddings else 2)
    return 2 * (body * update.computed_tokens + head * update.trained_tokens) * (3 if memory_plan.lora_rank else 4)


def decoding_bytes(memory_plan: MemoryPlan, work: Sequence[PlannedEpisode]) -> int:
    """Returns the weights, once for each token of the longest episode. Without prompts and cache, it errs low."""
    return memory_plan.weights * max(sum(call.reply_tokens for call in episode.calls) for episode in work)


@dataclass(frozen=True)
class BenchSetup:
    """What is being timed."""

    options: BenchSettings
    memory_plan: MemoryPlan
    engine: str
    settings: TrainSettings

    @property
    def size(self) -> tuple[int, int]:
        """Episodes and attempts: the paper's step on a GPU, and about an eighth of its calls elsewhere."""
        episodes, attempts = (32, 12) if self.memory_plan.machine.has_gpu else (16, 3)
        return self.options.episodes or episodes, self.options.max_attempts or attempts

    def work(self, step: int) -> list[PlannedEpisode]:
        return lock_step(
            self.options.seed + step, self.memory_plan.source.config.get_text_config().vocab_size, *self.size
        )

    def warm_up(self) -> list[PlannedEpisode]:
        """Returns a small step that is not timed, so that kernels are compiled and memory has grown fully."""
        return lock_step(-1, self.memory_plan.source.config.get_text_config().vocab_size, min(self.size[0], 16), 1)

    def describe(self) -> dict[str, Any]:
        machine = self.memory_plan.machine
        about = {"model": self.memory_plan.source.name, "machine": machine.name, "precision": machine.precision}
        return {
            **about,
            "engine": self.engine,
            "lora_rank": self.memory_plan.lora_rank,
            **dict(zip(("episodes", "max_attempts"), self.size)),
        }


@contextmanager
def open_bench(options: BenchSettings) -> Iterator[BenchSetup]:
    machine = Machine.detect(options.precision)
    tasks = max((options.episodes or 32) // 2, 1)
    settings = TrainSettings(
        engine=options.engine,
        lr=1e-6,
        max_prompt_tokens=512,
        compile=options.compile,
        staleness=options.staleness,
        **{**PAPER_SETTINGS, "tasks_per_step": tasks},
    )
    with TemporaryDirectory(prefix="abbel-") as folder:
        source = (
            random_model(options.shape, Path(folder))
            if options.shape
            else ModelSource.find(options.model or default_model(machine))
        )
        rank = default_rank(source, machine, settings) if options.lora_rank is None else options.lora_rank
        memory_plan = training_memory(source, machine, settings, rank)
        check_fit(memory_plan)
        yield BenchSetup(options, memory_plan, choose_engine(options.engine, machine, rank), settings)


async def time_steps(
    setup: BenchSetup, works: Sequence[list[PlannedEpisode]], progress: Progress
) -> list[dict[str, Any]]:
    """Returns each step's figures, on a stack that is loaded for them."""
    progress.begin("Loading the model")
    with open_hybrid_engine(setup.engine, setup.memory_plan, setup.settings) as hybrid:
        plan = setup.memory_plan
        for note in path_notes(plan.source, plan.context, plan.machine) + hybrid.notes:
            progress.note(note)
        hybrid.sync()
        await anext(replay_steps(hybrid, [setup.warm_up()]))
        progress.begin("Timing", len(works))
        steps: list[dict[str, Any]] = []
        about = {"attention": hybrid.learner.policy.attention, "compiled": hybrid.learner.policy.compiled}
        async for seconds, update in replay_steps(hybrid, works, setup.settings.staleness):
            least = {
                "flops": update_flops(setup.memory_plan, update),
                "bytes": decoding_bytes(setup.memory_plan, works[len(steps)]),
            }
            steps.append({**about, **seconds, **asdict(update), **least})
            progress.advance(step_s=seconds["step_s"])
    return steps


def summarize(setup: BenchSetup, steps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    mean = {name: fmean(step[name] or 0 for step in steps) for name in (*_SHOWN, "trained_tokens", "flops", "bytes")}
    memory, peaks = peak_memory(setup.memory_plan.machine), Peaks.of(setup.memory_plan.machine)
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
    with open_bench(options) as setup:
        steps = await time_steps(setup, [setup.work(step) for step in range(options.steps)], progress)
        return {**setup.describe(), **summarize(setup, steps)}


def peak_memory(machine: Machine) -> int:
    if machine.has_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
