"""GRPO: play, compare, update, repeat."""

from dataclasses import asdict
from time import perf_counter

from abbel_cli.evaluation.metrics import step_metrics
from abbel_cli.training.advantages import assign_advantages, rows_of
from abbel_cli.training.keeper import Keeper
from abbel_cli.training.rollouts import Rollouts
from abbel_cli.training.stack import Stack
from abbel_cli.training.validation import Validation


async def grpo(stack: Stack, rollouts: Rollouts, validation: Validation | None, keeper: Keeper) -> None:
    settings = keeper.settings
    for step in range(keeper.logged + 1, settings.steps + 1):
        began = perf_counter()
        if not settings.staleness:  # What a validation left cached would round apart from a run that resumed here.
            stack.sampler.backend.clear_cache()
        episodes = await rollouts.take(step)
        played = perf_counter()

        assign_advantages(episodes, settings)
        rows = rows_of(episodes)
        update = stack.update(rows)
        updated = perf_counter()

        rollouts.engine.adapter = stack.sync()
        ended = perf_counter()

        times = {
            "rollout_s": played - began,
            "update_s": updated - played,
            "sync_s": ended - updated,
            "step_s": ended - began,
        }
        metrics = {
            **step_metrics(episodes),
            **asdict(update),
            **times,
            "tokens_per_s": update.batch_tokens / times["step_s"],
        }
        if validation and keeper.validates(step):
            metrics |= await validation.run(rollouts.player)
        keeper.record({"step": step, **metrics}, episodes)
