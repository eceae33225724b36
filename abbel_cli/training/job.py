"""One `abbel train`: check, warm-start, load, and hand over to the loop."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from abbel_cli.agent.episode import check_budget
from abbel_cli.core.engine import Engine
from abbel_cli.core.records import Episode, Task
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.distributed.stopping import StoppedTogether, stopping_together
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.local import LocalEngine
from abbel_cli.envs.base import Environment, Game
from abbel_cli.envs.setup import example_game, open_environment
from abbel_cli.grading.base import make_grader
from abbel_cli.learner.hybrid_engine import check_sync, open_hybrid_engine
from abbel_cli.models.source import ModelSource
from abbel_cli.runs import resume
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run
from abbel_cli.runs.hooks import CheckpointHook, split_command
from abbel_cli.runs.plan import Plan, make_plan
from abbel_cli.runs.recipe import RUN_MARKER, Recipe
from abbel_cli.runs.recorder import StepRecorder, after_checkpoint
from abbel_cli.runs.tracking import Tracker
from abbel_cli.training.loop import grpo
from abbel_cli.training.rollouts import Rollouts, Validation
from abbel_cli.training.warm_start import demonstrations, listed_tasks, warm_start
from abbel_cli.util.errors import AbbelError, UserError, require
from abbel_cli.util.files import lock_folder, unused
from abbel_cli.util.progress import Progress


async def train(
    recipe: Recipe,
    out: Path | None,
    progress: Progress,
    dry_run: bool = False,
    ranks: RankGroup | None = None,
    same_warm_start: Sequence[Path] = (),
) -> dict[str, Any]:
    """Trains, or continues the run in `out`. Returns the run's folder, its settings and its last metrics.

    `same_warm_start` lists runs whose step 0 this one would only repeat.
    """
    ranks = ranks or RankGroup()
    run = Run(ranks.on_leader(lambda: out or unused(Path("runs") / recipe.name)))
    with nullcontext() if dry_run else ranks.leader_context(lambda: lock_folder(run.path, RUN_MARKER)):
        async with Clients(progress, ranks) as clients:
            job = await checked_job(recipe, run, clients)
            for note in job.plan.notes:
                progress.note(note)
            if not dry_run:
                await job.train(same_warm_start)
    last: Mapping[str, Any] = next(reversed(run.metrics()), {})
    return {"run": str(run.path), **last, "settings": {**job.plan.setup.values(), "test": recipe.test_values()}}


async def checked_job(recipe: Recipe, run: Run, clients: Clients) -> "TrainingJob":
    """Makes every check that needs no weights, and writes nothing."""
    setup = resume.training_setup(recipe, run)
    recipe.check()
    split_command(setup.settings.on_checkpoint or "")
    if setup.settings.wandb:
        require("wandb", "wandb")
    clients.progress.begin("Checking the settings")
    env = await open_environment(setup, clients)
    game = await example_game(env, "train", clients)
    make_grader(setup.settings).check(game)
    plan = make_plan(setup, game.defines("teacher_action"), clients.ranks)
    if plan.settings.memory.fits_budget:
        check_budget(game, plan.settings, plan.chat)
    resume.check_command(run, plan, recipe, env)
    return TrainingJob(run, plan, recipe, env, game, clients)


class TrainingJob:
    def __init__(self, run: Run, plan: Plan, recipe: Recipe, env: Environment, game: Game, clients: Clients) -> None:
        self.run, self.plan, self.recipe, self.env, self.game, self.clients = run, plan, recipe, env, game, clients
        self.settings, self.progress, self.ranks = plan.settings, clients.progress, clients.ranks

    async def train(self, same_warm_start: Sequence[Path]) -> None:
        run, settings, checkpoints = self.run, self.settings, self.run.checkpoints
        self.plan.source.weight_files()
        self.ranks.on_leader(lambda: resume.begin(run, self.plan, self.recipe, self.env))
        self.progress.note(
            f"Continuing {run.path} from step {checkpoints.latest}."
            if checkpoints.latest
            else f"Writing to {run.path}."
        )
        validation = await self._validation()
        project = settings.wandb_project if settings.wandb and self.ranks.is_leader else None
        with (
            CheckpointHook(run, settings.on_checkpoint, settings.on_checkpoint_timeout, self.progress) as hook,
            Tracker(project, run.info()["id"], run.path, run.name, self.plan.setup.values(), self.progress) as tracker,
        ):
            if settings.warm_start_steps and not checkpoints.path(0).exists():
                self.ranks.on_leader(lambda: self._share_warm_start([Run(path) for path in same_warm_start]))
            if settings.warm_start_steps and not checkpoints.path(0).exists():
                stored = await self._stored_demonstrations()
                with self.ranks.leader_context(
                    lambda: checkpoints.writing(0, self.plan.source.fingerprint())
                ) as folder:
                    await warm_start(self.plan, self.env, stored, folder, self.progress)
                self.plan.machine.release_memory()
            self.ranks.on_leader(lambda: after_checkpoint(run, settings, hook))
            if checkpoints.latest < settings.steps or self.ranks.on_leader(run.held):
                await self._grpo(validation, hook, tracker)

    def _share_warm_start(self, others: Sequence[Run]) -> None:
        """Links another run's step 0, if one has it by now and was made from the same code, data and model."""
        for other in others:
            if (start := other.checkpoints.path(0)).exists() and other.fingerprint().is_like(self.run.fingerprint()):
                with self.run.checkpoints.writing(0, self.plan.source.fingerprint()) as folder:
                    for file in start.iterdir():
                        if file.is_file() and not (folder / file.name).exists():
                            (folder / file.name).hardlink_to(file)
                return self.progress.note(f"The warm start is that of {other.name}.")

    async def _validation(self) -> Validation | None:
        if not self.settings.eval_every:
            return None
        return Validation(self.env, self.settings, await self._test_tasks(), self.clients)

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
        with open_hybrid_engine(plan.engine, replace(plan.memory_plan, source=start), settings) as hybrid:
            for note in hybrid.notes:
                self.progress.note(note)
            await check_sync(hybrid, plan.chat)
            if step := checkpoints.latest:
                hybrid.learner.optimizer.load(checkpoints.path(step) / OPTIMIZER)
                hybrid.learner.updates = step
            engine = LocalEngine(hybrid.sampler, plan.chat, hybrid.sync())

            @cache
            def frozen_start() -> Engine:
                """Returns the starting model: with LoRA the loaded one without its adapter, and otherwise a copy."""
                return engine.with_adapter(None) if settings.lora_rank else self.clients.load(start, plan.machine)

            writer = None
            if settings.belief_source == "frozen":
                writer = await self.clients.model(settings.belief_model) if settings.belief_model else frozen_start()
            if grader := make_grader(settings) if settings.grader else None:
                await grader.open(self.game, self.clients, frozen_start)
            rollouts = Rollouts(self.env, engine, settings, writer, grader, self.clients)
            recorder = StepRecorder(self.run, settings, hybrid.learner, plan.chat, hook, tracker, self.progress, step)
            self.progress.begin("GRPO", settings.steps, len(self.run.metrics()))
            with stopping_together(self.ranks):
                try:
                    await grpo(hybrid, rollouts, validation, recorder)
                except (KeyboardInterrupt, asyncio.CancelledError, AbbelError) as error:
                    if self.ranks.size == 1 or isinstance(error, StoppedTogether):
                        recorder.save_on_interrupt()
                    raise
                finally:
                    await rollouts.close()
                    recorder.finish_saving()
