"""`abbel doctor --check`: the real training path for a few steps, on random weights, and a line on each thing tried."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from abbel_cli.bench.allocations import with_peak_bytes
from abbel_cli.bench.workload import PlannedCall, PlannedEpisode, lock_step, replay_episodes
from abbel_cli.core.records import Tokens
from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.engines.agreement import is_rounding
from abbel_cli.engines.launch import choose_engine, engine_notes
from abbel_cli.learner.hybrid_engine import HybridEngine, check_sync_on, open_hybrid_engine
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.models.defaults import random_model
from abbel_cli.models.machine import GIB, Machine, Stopwatch
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.runs.plan import DEFAULT_LORA_RANK, path_notes, training_memory
from abbel_cli.util.errors import AbbelError, first_line
from abbel_cli.util.progress import Progress

FAILED = "FAILED"
_PROBE = Tokens([1, 2], list(range(3, 64)), [])
_REPLY_TOKENS = 32


async def try_training(progress: Progress) -> dict[str, str]:
    """Trains with LoRA, and then with all weights. A line that starts with `FAILED` says what did not hold."""
    machine, found = Machine.detect(), dict[str, str]()
    found["shape"] = shape = "qwen2.5-1.5b" if machine.has_gpu else "smollm2-135m"
    settings = TrainSettings(**PAPER_SETTINGS, lr=1e-5, max_prompt_tokens=512, compile=machine.has_gpu)
    with TemporaryDirectory(prefix="abbel-") as folder:
        source = random_model(shape, Path(folder))
        for how, rank in (("LoRA", DEFAULT_LORA_RANK), ("all weights", 0)):
            plan = training_memory(source, machine, settings, rank)
            if not plan.fits:
                found[how] = f"not tried: it needs about {plan.min_bytes / GIB:.0f} GiB"
                continue
            trial = _Trial(how, plan, settings, progress)
            try:
                await trial.run(Path(folder))
            except Exception as error:  # Whatever it is, the table is what the user needs for a report.
                trial.lines[trial.stage] = f"{FAILED}: {type(error).__name__}: {first_line(error)}"
            found |= {f"{how}: {stage}": line for stage, line in trial.lines.items()}
            machine.release_memory()
    return found


class _Trial:
    def __init__(self, name: str, plan: MemoryPlan, settings: TrainSettings, progress: Progress) -> None:
        self.name, self.plan, self.settings, self.progress = name, plan, settings, progress
        self.stage, self.lines = "", dict[str, str]()

    @contextmanager
    def _doing(self, stage: str) -> Iterator[list[str]]:
        self.progress.begin(f"{self.name}: {stage}")
        self.stage, watch, said = stage, Stopwatch(self.plan.machine), list[str]()
        with watch.timing(stage):
            yield said
        self.lines[stage] = f"ok in {watch.result()['step_s']:.1f} s" + "".join(f"; {fact}" for fact in said)

    async def run(self, folder: Path) -> None:
        plan, machine, self.stage = self.plan, self.plan.machine, "start"
        self.progress.begin(f"{self.name}: start")
        engine = choose_engine("auto", machine, plan.lora_rank)
        sleeps = plan.can_sleep and not plan.shares_weights
        with open_hybrid_engine(engine, plan, self.settings, sleeps) as hybrid:
            policy = hybrid.learner.policy
            compiled = "compiled" if policy.compiled else "not compiled"
            self.lines["start"] = f"ok; engine {engine}; attention {policy.attention}; {compiled}"
            notes = path_notes(plan.source, plan.context, machine) + engine_notes("auto", machine, plan.lora_rank)
            self.lines["fallbacks"] = " ".join(notes + hybrid.notes) or "none"
            with self._doing("sleep and sync" if sleeps else "sync"):
                hybrid.sync()
                await check_sync_on(hybrid, _PROBE)
            for step in (1, 2):
                with self._doing(f"step {step}") as said:
                    samples = await self._step(hybrid, step, said)
            if plan.lora_rank:  # All weights take the same code, and gigabytes of disk.
                with self._doing("save and resume"):
                    _save_and_resume(hybrid, samples[:2], folder)
            self.stage = "shutdown"

    async def _step(self, hybrid: HybridEngine, step: int, said: list[str]) -> list[TrainingSample]:
        plan, machine, accumulator = self.plan, self.plan.machine, hybrid.learner.accumulator
        work = lock_step(step, plan.source.config.vocab_size, 64 if machine.has_gpu else 2, 1)
        short = [PlannedEpisode([PlannedCall(one.calls[0].prompt, _REPLY_TOKENS)], one.advantage) for one in work]
        hybrid.sync()
        samples = await replay_episodes(hybrid, work if machine.has_gpu else short)
        hybrid.sampler.backend.sleep()
        backward = partial(hybrid.learner.backward, samples)
        update, added = with_peak_bytes(machine, backward) if step > 1 else (backward(), 0)  # The first compiles.
        hybrid.step(update)
        gap = update.logprob_gap or 0
        if not update.grad_norm or not is_rounding(gap, machine.precision, 1.0):
            raise AbbelError(f"the gradient's norm is {update.grad_norm}, and logprob_gap is {gap:.3f}")
        said.append(f"logprob_gap {gap:.3f}")
        if added:
            tokens = min(update.computed_tokens, accumulator.micro_batch_tokens)
            planned = plan.update(tokens, tokens > accumulator.stored_tokens)
            verdict = "ok" if added <= planned else "over the plan"
            self.lines["update's memory"] = f"{verdict}; {planned / GIB:.2f} GiB planned, {added / GIB:.2f} measured"
        return samples


def _save_and_resume(hybrid: HybridEngine, samples: list[TrainingSample], folder: Path) -> None:
    """Saves, trains on, loads, and requires the weights and Adam's moments to be those that were saved."""
    learner, optimizer = hybrid.learner, hybrid.learner.optimizer

    def state() -> list[torch.Tensor]:
        moments = (tensor for own in optimizer.adam.state.values() for tensor in own.values())
        return [tensor.detach().to("cpu", copy=True) for tensor in (*optimizer.weights.values(), *moments)]

    learner.policy.save(folder / "checkpoint")
    optimizer.save(folder / "optimizer")
    saved = state()
    learner.update(samples)
    optimizer.load(folder / "optimizer")
    if not all(map(torch.equal, state(), saved)):
        raise AbbelError("the state that was loaded is not the one that was saved")
    hybrid.sampler.backend.load_adapter("resumed", folder / "checkpoint")
