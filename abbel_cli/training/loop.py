"""GRPO: play, compare, update, repeat."""

from dataclasses import asdict

from abbel_cli.engines.agreement import is_rounding
from abbel_cli.errors import AbbelError
from abbel_cli.evaluation.metrics import step_metrics
from abbel_cli.interrupts import uninterrupted
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.advantages import assign_advantages, rows_of
from abbel_cli.training.keeper import Keeper
from abbel_cli.training.learner import Update
from abbel_cli.training.rollouts import Rollouts
from abbel_cli.training.stack import Stack
from abbel_cli.training.stopwatch import Stopwatch
from abbel_cli.training.validation import Validation


async def grpo(stack: Stack, rollouts: Rollouts, validation: Validation | None, keeper: Keeper) -> None:
    async def conclude() -> None:
        if keeper.awaits_validation:
            keeper.add_validation(await validation.run(rollouts.player) if validation else {})
        keeper.announce()

    await conclude()  # The last command may have stopped in a validation.
    for step in range(keeper.logged + 1, keeper.settings.steps + 1):
        watch = Stopwatch(stack.learner.policy.machine)
        with watch.timing("rollout"):
            episodes = await rollouts.take(step)
        with watch.timing("save"):
            keeper.finish_saving()
        with watch.timing("update"):
            assign_advantages(episodes, keeper.settings)
            update = stack.backward(rows_of(episodes))
        _require_small_gap(update, stack, keeper.settings)

        with uninterrupted():  # Wherever an interrupt lands, the weights are those of the last recorded step.
            with watch.timing("update"):
                stack.step(update)
            with watch.timing("sync"):
                rollouts.engine.adapter = stack.sync()
            times = watch.result()
            rate = {"tokens_per_s": update.batch_tokens / times["step_s"]}
            keeper.record({"step": step, **step_metrics(episodes), **asdict(update), **times, **rate}, episodes)
        await conclude()
    keeper.finish_saving()


def _require_small_gap(update: Update, stack: Stack, settings: TrainSettings) -> None:
    gap = update.logprob_gap or 0
    if not settings.staleness and not is_rounding(gap, stack.learner.policy.machine.precision, settings.temperature):
        raise AbbelError(
            f"The engine no longer samples from the learner's weights (logprob_gap {gap:.2f}), so the step was not "
            "trained on; repeat the command with --engine embedded."
        )
