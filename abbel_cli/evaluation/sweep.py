"""One `abbel eval`: every checkpoint of some runs, or one model, on the same seeded tasks."""

import asyncio
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abbel_cli.agent.players import ModelPlayer
from abbel_cli.engines.clients import Clients
from abbel_cli.envs.base import Environment
from abbel_cli.envs.opening import example_game, open_environment
from abbel_cli.errors import UserError, require
from abbel_cli.evaluation.rows import RowJob, play_rows
from abbel_cli.evaluation.store import FREE_TO_CHANGE, Cell, EvalStore
from abbel_cli.files import unused
from abbel_cli.progress import Progress
from abbel_cli.runs.folder import Run
from abbel_cli.runs.tracking import Tracker
from abbel_cli.seeds import derive_seed
from abbel_cli.settings.recipe import Recipe, Setup, load_recipe
from abbel_cli.settings.schema import EvalSettings

if TYPE_CHECKING:
    from abbel_cli.evaluation.stage import Stage
    from abbel_cli.evaluation.subjects import Subject

WATCH_EVERY_S = 2.0


@dataclass(frozen=True)
class EvalRequest:
    target: str | None = None
    ckpts: Sequence[Path] = ()
    """Run folders, or checkpoints."""
    steps: Sequence[int] = ()
    flags: Mapping[str, Any] = field(default_factory=dict)
    out: Path | None = None
    watch: bool = False
    trust_code: bool = False

    def recipe_for(self, run: Run | None) -> Recipe:
        """A run supplies its own environment and settings. A TARGET that names another task replaces them."""
        named = load_recipe(self.target, self.trust_code) if self.target else None
        if run is None:
            if named is None:
                raise UserError(
                    "Say what to evaluate on: `abbel eval TARGET --model NAME`, or `abbel eval --ckpts RUN`."
                )
            return named
        if named is None:
            return run.recipe(self.trust_code)
        trained = run.info()["settings"]
        if named.values or named.test:
            return named
        if _class_name(trained["env"]) in (_class_name(named.target), named.env_class.name):
            return run.recipe(self.trust_code, named.target)
        return named.overridden({"mode": trained["mode"]})


def _class_name(target: str) -> str:
    return target.rpartition(":")[2]


@dataclass(frozen=True)
class EvalResult:
    rows: list[dict[str, Any]]
    folders: list[Path]
    problems: list[str]
    """What could not be evaluated. It does not stop the rest."""


async def evaluate(request: EvalRequest, progress: Progress) -> EvalResult:
    if request.ckpts and {"model", "base_url"} & request.flags.keys():
        raise UserError("--ckpts already says which models to evaluate; drop --model and --base-url.")
    if not request.ckpts and (request.steps or request.watch):
        raise UserError("--steps and --watch are about a run's checkpoints; add --ckpts RUN.")
    async with Clients(progress) as clients:
        sweep = _Sweep(request, clients)
        await (sweep.checkpoints() if request.ckpts else sweep.one_model())
        sweep.track()
        rows = [row for store in sweep.stores.values() for row in store.rows()]
        return EvalResult(rows, list(sweep.stores), list(sweep.problems))


class _Sweep:
    def __init__(self, request: EvalRequest, clients: Clients) -> None:
        self.request, self.clients, self.progress = request, clients, clients.progress
        self.stores: dict[Path, EvalStore] = {}
        self.problems: dict[str, None] = {}
        self._envs: dict[str, Environment] = {}
        self._tracked: dict[Path, tuple[EvalSettings, Run | None]] = {}
        self._stage: Stage | None = None

    async def one_model(self, model: str | None = None) -> None:
        model = model or self.request.flags.get("model")
        run = Run.holding(Path(model))[0] if model and "base_url" not in self.request.flags else None
        recipe = self.request.recipe_for(run)
        flags = {"revision": None, **self.request.flags, "model": model} if model else self.request.flags
        setup = recipe.for_evaluation(flags)
        settings, out = setup.settings, self.request.out or unused(Path("evals") / recipe.name)
        if settings.base_url and settings.model:
            engine = await self.clients.model(settings.model, settings.base_url, settings.api_key_env)
            writer = await self.clients.model(settings.belief_model) if settings.belief_model else None
            jobs = await self._jobs(recipe, flags, out, settings.model)
            self.progress.begin("Evaluating", sum(len(job.missing) for job in jobs))
            await play_rows([(job, ModelPlayer(engine, job.setup.settings, writer)) for job in jobs], self.progress)
            return
        from abbel_cli.evaluation.subjects import model_subject
        from abbel_cli.models.defaults import default_model
        from abbel_cli.models.machine import Machine

        subject = model_subject(settings.model or default_model(Machine.detect()), settings.revision)
        if not settings.model:
            self.progress.note(f"Chosen for this machine: model {subject.name}.")
        jobs = await self._jobs(recipe, {**flags, "model": subject.name}, out, subject.name, subject.fingerprint())
        await self._play([(subject, job) for job in jobs])

    async def checkpoints(self) -> None:
        runs: dict[Path, list[int]] = {}
        for path in self.request.ckpts:
            run, step = Run.holding(path)
            if run and step is not None:
                runs.setdefault(run.path, []).append(step)
            elif any((path / name).exists() for name in ("config.json", "adapter_config.json")):
                await self.one_model(str(path))
            elif Run(path).exists:
                runs[path.resolve()] = list(self.request.steps)
            else:
                self.problems[f"{path} is not a run folder or a checkpoint; name the --out of an `abbel train`."] = None
        if len({path.name for path in runs}) < len(runs) and self.request.out:
            raise UserError("Two of the runs have the same folder name; rename one, or drop --out.")
        seen: set[tuple[Path, int]] = set()
        while True:
            training = self.request.watch and any(Run(path).is_training for path in runs)
            work = [
                pair for path, steps in runs.items() for pair in await self._new_work(Run(path), steps, seen, training)
            ]
            await self._play(work)
            if not training:
                return
            self.progress.begin("Waiting for the next checkpoint")
            await asyncio.sleep(WATCH_EVERY_S)

    async def _new_work(
        self, run: Run, chosen: Sequence[int], seen: set[tuple[Path, int]], training: bool
    ) -> list[tuple["Subject", RowJob]]:
        from abbel_cli.evaluation.subjects import checkpoint_subject

        recipe, work, saved = self.request.recipe_for(run), [], run.checkpoints.steps()
        out = self.request.out or run.path / "eval" / _folder_name(self.request)
        for step in sorted(set(chosen) or {0, *saved}):
            coming = training and step not in saved and (step or run.info()["settings"]["warm_start_steps"])
            if (run.path, step) in seen or coming:
                continue
            seen.add((run.path, step))
            try:
                subject = checkpoint_subject(run, step)
                weights = subject.fingerprint()
            except UserError as problem:
                self.problems[str(problem)] = None
                continue
            jobs = await self._jobs(recipe, self.request.flags, out, subject.name, weights, step, run)
            work += [(subject, job) for job in jobs]
        return work

    async def _jobs(
        self,
        recipe: Recipe,
        flags: Mapping[str, Any],
        out: Path,
        model: str,
        weights: str | None = None,
        step: int | None = None,
        run: Run | None = None,
    ) -> list[RowJob]:
        """One for each of the environment's variants."""
        setup, jobs = recipe.for_evaluation(flags), []
        if setup.settings.wandb:
            require("wandb", "wandb")
        for variant in setup.env_class.variants(setup.env_settings):
            varied = recipe.for_evaluation({**flags, **variant})
            env = await self._environment(varied)
            if out not in self.stores:
                self.stores[out] = self.clients.enter_context(EvalStore.open(out))
                self._tracked[out] = (setup.settings, run)
            cell = Cell(env.name, model, varied.settings.mode, step, run.name if run else None, dict(variant))
            jobs.append(RowJob(self.stores[out], cell, varied, env, weights))
        return jobs

    async def _environment(self, setup: Setup[EvalSettings]) -> Environment:
        key = setup.target + setup.env_settings.model_dump_json()
        if key not in self._envs:
            self._envs[key] = await open_environment(setup, self.clients)
            await example_game(self._envs[key], "test", self.clients)
        return self._envs[key]

    async def _play(self, work: list[tuple["Subject", RowJob]]) -> None:
        from abbel_cli.evaluation.stage import Stage

        if not (work := [(subject, job) for subject, job in work if job.missing]):
            return
        if self._stage is None:
            runs = [run for _, run in self._tracked.values() if run]
            rank = max([s.lora_rank for s, _ in work] + [run.info()["settings"]["lora_rank"] for run in runs])
            self._stage = self.clients.enter_context(
                Stage(self.clients, rank, max(j.setup.settings.context for _, j in work))
            )
        self.progress.begin("Evaluating", sum(len(job.missing) for _, job in work))
        size = Stage.at_once(work[0][1].setup.settings)
        for _, group in groupby(work, key=lambda pair: (pair[0].base, pair[1].setup.settings.precision)):
            pairs = list(group)
            for start in range(0, len(pairs), size):
                batch = pairs[start : start + size]
                async with self._stage.players([(subject, job.setup.settings) for subject, job in batch]) as players:
                    await play_rows([(job, player) for (_, job), player in zip(batch, players)], self.progress)

    def track(self) -> None:
        for out, (settings, run) in self._tracked.items():
            if settings.wandb:
                name = f"{run.name}/{out.name}" if run else out.name
                identity = f"{derive_seed(str(out.resolve()), run.info()['id'] if run else ''):x}"
                with Tracker(
                    settings.wandb_project, identity, out, name, settings.model_dump(), self.progress
                ) as tracker:
                    tracker.log_summary(self.stores[out].rows())


def _folder_name(request: EvalRequest) -> str:
    """`test` for a run's own test; otherwise a name that the same overrides always lead to."""
    overrides = {name: value for name, value in sorted(request.flags.items()) if name not in FREE_TO_CHANGE}
    parts = [Path(request.target).stem] if request.target else []
    parts += [f"{name}={value}" for name, value in overrides.items()]
    plain = re.sub(r"[^\w.=,-]+", "_", name := "-".join(["test", *parts]))[:60]
    return (
        plain
        if plain == name
        else f"{plain}-{derive_seed(json.dumps([request.target, overrides], default=str)) % 16**6:06x}"
    )
