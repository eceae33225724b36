"""One `abbel train`: check, warm-start, load, and hand over to the loop."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from abbel_cli.agent.records import Episode, Task
from abbel_cli.engines.base import Engine
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.local import LocalEngine
from abbel_cli.envs.base import Environment, Game
from abbel_cli.envs.opening import example_game, open_environment
from abbel_cli.errors import AbbelError, UserError, require
from abbel_cli.files import claimed, unused
from abbel_cli.grading.graders import check_support, open_grader
from abbel_cli.models.source import ModelSource
from abbel_cli.progress import Progress
from abbel_cli.ranks.stopping import StoppedTogether, stopping_together
from abbel_cli.ranks.world import WORLD
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run
from abbel_cli.runs.hooks import CheckpointHook, split_command
from abbel_cli.runs.tracking import Tracker
from abbel_cli.settings.recipe import RUN_MARKER, Recipe
from abbel_cli.training import resume
from abbel_cli.training.demonstrations import demonstrations, listed_tasks
from abbel_cli.training.keeper import Keeper, tidy
from abbel_cli.training.loop import grpo
from abbel_cli.training.plan import Plan, make_plan
from abbel_cli.training.rollouts import Rollouts
from abbel_cli.training.stack import open_stack
from abbel_cli.training.sync_check import check_sync
from abbel_cli.training.validation import Validation
from abbel_cli.training.warm_start import warm_start


async def train(recipe: Recipe, out: Path | None, progress: Progress, dry_run: bool = False) -> dict[str, Any]:
    """Train, or continue the run in `out`. Returns the run's folder, its settings and its last metrics."""
    run = Run(WORLD.on_leader(lambda: out or unused(Path("runs") / recipe.name)))
    setup = resume.training_setup(recipe, run)
    recipe.check()
    split_command(setup.settings.on_checkpoint or "")
    if setup.settings.wandb:
        require("wandb", "wandb")
    with nullcontext() if dry_run else WORLD.led(lambda: claimed(run.path, RUN_MARKER)):
        async with Clients(progress) as clients:
            progress.begin("Checking the settings")
            env = await open_environment(setup, clients)
            game = await example_game(env, "train", clients)
            check_support(setup.settings, game)
            plan = make_plan(setup, game.defines("teacher_action"))
            resume.check_command(run, plan, recipe, env)
            for note in plan.notes:
                progress.note(note)
            if not dry_run:
                await _Job(run, plan, recipe, env, game, clients).train()
    last: Mapping[str, Any] = next(reversed(run.metrics()), {})
    return {"run": str(run.path), **last, "settings": {**plan.setup.values(), "test": recipe.test_values()}}


class _Job:
    def __init__(self, run: Run, plan: Plan, recipe: Recipe, env: Environment, game: Game, clients: Clients) -> None:
        self.run, self.plan, self.recipe, self.env, self.game, self.clients = run, plan, recipe, env, game, clients
        self.settings, self.progress = plan.settings, clients.progress

    async def train(self) -> None:
        run, settings, checkpoints = self.run, self.settings, self.run.checkpoints
        self.plan.source.weight_files()
        WORLD.on_leader(lambda: resume.begin(run, self.plan, self.recipe, self.env))
        self.progress.note(
            f"Continuing {run.path} from step {checkpoints.latest}."
            if checkpoints.latest
            else f"Writing to {run.path}."
        )
        validation = await self._validation()
        project = settings.wandb_project if settings.wandb and WORLD.leads else None
        with (
            CheckpointHook(run, settings.on_checkpoint, settings.on_checkpoint_timeout, self.progress) as hook,
            Tracker(project, run.info()["id"], run.path, run.name, self.plan.setup.values(), self.progress) as tracker,
        ):
            if settings.warm_start_steps and not checkpoints.path(0).exists():
                stored = await self._stored_demonstrations()
                with WORLD.led(lambda: checkpoints.writing(0, self.plan.source.fingerprint())) as folder:
                    await warm_start(self.plan, self.env, stored, folder, self.progress)
                self.plan.machine.release_memory()
            WORLD.on_leader(lambda: tidy(run, settings, hook))
            if checkpoints.latest < settings.steps or WORLD.on_leader(run.held):
                await self._grpo(validation, hook, tracker)

    async def _validation(self) -> Validation | None:
        if not self.settings.eval_every:
            return None
        return Validation(self.env, self.settings, await self._test_tasks(), self.progress)

    async def _stored_demonstrations(self) -> Sequence[Episode] | None:
        if not self.settings.warm_start_from:
            return None
        try:
            tested = await self._test_tasks(all_listed=True)
        except UserError:
            tested = []  # It has none.
        return demonstrations(self.env, self.settings, tested, self.progress)

    async def _test_tasks(self, all_listed: bool = False) -> list[Task]:
        """Returns the tasks that the recipe's test plays, and with `all_listed`, those that a longer test would."""
        test = self.recipe.for_evaluation({})
        async with Clients() as clients:
            same = test.env_settings == self.env.settings
            tested = self.env if same else await open_environment(test, clients)
            tasks = [tested.draw("test", index, test.settings.seed) for index in range(test.settings.episodes)]
            return [*tasks, *listed_tasks(tested, "test")] if all_listed else tasks

    async def _grpo(self, validation: Validation | None, hook: CheckpointHook, tracker: Tracker) -> None:
        plan, settings, checkpoints = self.plan, self.settings, self.run.checkpoints
        start = ModelSource.find(str(checkpoints.path(0))) if settings.warm_start_steps else plan.source
        self.progress.begin("Loading the model")
        with open_stack(plan.engine, replace(plan.budget, source=start), settings) as stack:
            if fault := stack.learner.policy.compiling_fault:
                self.progress.note(f"Going on without compiled layers ({fault}).")
            await check_sync(stack, plan.chat)
            if step := checkpoints.latest:
                stack.learner.optimizer.load(checkpoints.path(step) / OPTIMIZER)
                stack.learner.updates = step
            engine = LocalEngine(stack.sampler, plan.chat, stack.sync())

            @cache
            def frozen_start() -> Engine:
                """With LoRA it is the loaded model without its adapter; otherwise a copy."""
                return engine.with_adapter(None) if settings.lora_rank else self.clients.load(start, plan.machine)

            writer = None
            if settings.belief_source == "frozen":
                writer = await self.clients.model(settings.belief_model) if settings.belief_model else frozen_start()
            grader = await open_grader(settings, self.game, self.clients, frozen_start)
            rollouts = Rollouts(self.env, engine, settings, writer, grader, self.clients)
            keeper = Keeper(self.run, settings, stack.learner, plan.chat, hook, tracker, self.progress, step)
            self.progress.begin("GRPO", settings.steps, len(self.run.metrics()))
            with stopping_together():
                try:
                    await grpo(stack, rollouts, validation, keeper)
                except (KeyboardInterrupt, asyncio.CancelledError, AbbelError) as error:
                    if WORLD.size == 1 or isinstance(error, StoppedTogether):
                        keeper.save_on_interrupt()
                    raise
                finally:
                    await rollouts.close()
                    keeper.finish_saving()
