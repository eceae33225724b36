"""GRPO: play, compare, update, repeat."""

import math
from dataclasses import asdict

from abbel_cli.core.metrics import step_metrics
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.agreement import is_rounding
from abbel_cli.learner.hybrid_engine import HybridEngine
from abbel_cli.learner.learner import Update
from abbel_cli.models.machine import Stopwatch
from abbel_cli.runs.recorder import StepRecorder
from abbel_cli.training.advantages import assign_advantages, training_samples
from abbel_cli.training.rollouts import Rollouts, Validation
from abbel_cli.util.errors import AbbelError
from abbel_cli.util.interrupts import uninterrupted


async def grpo(hybrid: HybridEngine, rollouts: Rollouts, validation: Validation | None, recorder: StepRecorder) -> None:
    learner, settings = hybrid.learner, recorder.settings

    async def conclude() -> None:
        if recorder.awaits_validation:
            recorder.add_validation(await validation.run(rollouts.player) if validation else {})
        recorder.announce()

    await conclude()  # The last command may have stopped in a validation.
    for step in range(recorder.logged + 1, settings.steps + 1):
        watch = Stopwatch(learner.policy.machine)
        with watch.timing("rollout"):
            episodes = await rollouts.take(step)
        with watch.timing("save"):
            recorder.finish_saving()
        with watch.timing("update"):
            assign_advantages(episodes, settings)
            update = hybrid.backward(samples := training_samples(episodes, settings))
        _require_small_gap(update, hybrid, settings)

        with uninterrupted():  # Wherever an interrupt lands, the weights are those of the last recorded step.
            with watch.timing("update"):
                learner.optimizer.set_lr(lr := learning_rate(step, settings))
                for _ in range(settings.updates_per_step - 1):
                    learner.step(update)
                    update = learner.backward(samples)
                hybrid.step(update)
                learner.updates = step
            with watch.timing("sync"):
                rollouts.engine.adapter = hybrid.sync()
            times = watch.result()
            rate = {"lr": lr, "tokens_per_s": update.batch_tokens / times["step_s"]}
            recorder.record({"step": step, **step_metrics(episodes), **asdict(update), **times, **rate}, episodes)
        await conclude()
    recorder.finish_saving()


def learning_rate(step: int, settings: TrainSettings) -> float:
    """Returns the rate of a step from 1. A falling one would reach 0 in the step after the last."""
    if step <= settings.warmup_steps:
        return (settings.lr or 0.0) * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (settings.steps - settings.warmup_steps)
    share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.lr_schedule]
    return (settings.lr or 0.0) * share


def _require_small_gap(update: Update, hybrid: HybridEngine, settings: TrainSettings) -> None:
    gap = update.logprob_gap or 0
    if not settings.staleness and not is_rounding(gap, hybrid.learner.policy.machine.precision, settings.temperature):
        raise AbbelError(
            f"The engine no longer samples from the learner's weights (logprob_gap {gap:.2f}), so the step was not "
            "trained on; repeat the command with --engine embedded."
        )
