"""One `abbel eval`: every checkpoint of some runs, or one model, on the same seeded tasks."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abbel_cli.core.settings import PlaySettings
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.clients import Clients
from abbel_cli.evaluation.runner import EvalJob, EvalRunner
from abbel_cli.evaluation.store import FREE_TO_CHANGE, folder_name
from abbel_cli.runs.folder import Run
from abbel_cli.runs.paths import relocated
from abbel_cli.runs.recipe import Recipe, load_recipe
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import unused
from abbel_cli.util.progress import Progress

if TYPE_CHECKING:
    from abbel_cli.evaluation.engine_pool import EnginePool
    from abbel_cli.runs.models import ModelUnderTest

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
    vary: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Settings that each get a row for every value."""

    def recipe_for(self, run: Run | None) -> Recipe:
        """Returns a run's own environment and settings, unless a TARGET names another task."""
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
        untrusted = frozenset(["mode"] if ":" in trained["mode"] and not self.trust_code else [])
        recipe = replace(named, values={"mode": run.settings()["mode"]}, untrusted=untrusted)
        of_mode = recipe.schema(PlaySettings).model_fields.keys() - PlaySettings.model_fields.keys()
        return replace(recipe, values={**recipe.values, **{name: trained[name] for name in of_mode & trained.keys()}})


def _class_name(target: str) -> str:
    return target.rpartition(":")[2]


@dataclass(frozen=True)
class EvalResult:
    rows: list[dict[str, Any]]
    folders: list[Path]
    problems: list[str]
    """What could not be evaluated. It does not stop the rest."""


async def evaluate(request: EvalRequest, progress: Progress, ranks: RankGroup | None = None) -> EvalResult:
    if request.ckpts and {"model", "base_url"} & {*request.flags, *request.vary}:
        raise UserError("--ckpts already says which models to evaluate; drop --model and --base-url.")
    if not request.ckpts and (request.steps or request.watch):
        raise UserError("--steps and --watch are about a run's checkpoints; add --ckpts RUN.")
    if name := min(request.vary.keys() & {*request.flags, *FREE_TO_CHANGE}, default=None):
        cause = "is also given as a flag" if name in request.flags else "does not tell rows apart"
        raise UserError(f"--vary cannot take {name}, which {cause}; drop one.")
    async with Clients(progress, ranks) as clients:
        sweep = _Sweep(request, clients)
        for model in () if request.ckpts else request.vary.get("model", [None]):
            await sweep.one_model(model)
        await sweep.checkpoints()
        return EvalResult(sweep.runner.finish(), list(sweep.runner.stores), list(sweep.problems))


class _Sweep:
    def __init__(self, request: EvalRequest, clients: Clients) -> None:
        self.request, self.clients, self.progress = request, clients, clients.progress
        self.runner, self.ranks = EvalRunner(clients, request.vary), clients.ranks
        self._new_folder: Path | None = None
        self.problems: dict[str, None] = {}
        self._pool: EnginePool | None = None
        self._pruned: set[Path] = set()

    async def one_model(self, model: str | None = None) -> None:
        model = model or self.request.flags.get("model")
        run = Run.holding(Path(model))[0] if model and "base_url" not in self.request.flags else None
        recipe = self.request.recipe_for(run)
        flags = {"revision": None, **self.request.flags, "model": model} if model else self.request.flags
        setup = recipe.for_evaluation(flags)
        settings = setup.settings
        if settings.base_url and settings.model:
            # Replies may cost money, so the same command finds its folder again.
            out = self.request.out or Path("evals") / folder_name(recipe.name, self.request.flags, settings.base_url)
            jobs = await self.runner.jobs(recipe, flags, out, settings.model)
            self.runner.refuse_idle(jobs, self.request.flags)
            return await self.runner.play_served(jobs)
        out = self._new_folder = self.request.out or self._new_folder or unused(Path("evals") / recipe.name)
        from abbel_cli.models.defaults import default_model
        from abbel_cli.models.machine import Machine
        from abbel_cli.runs.models import find_model

        subject = find_model(settings.model or default_model(Machine.detect()), settings.revision)
        if not settings.model:
            self.progress.note(f"Chosen for this machine: model {subject.name}.")
        jobs = await self.runner.jobs(recipe, {**flags, "model": subject.name}, out, subject.name, subject)
        self._refuse_changed_inputs(run, jobs)
        await self._play([(subject, job) for job in jobs])

    async def checkpoints(self) -> None:
        runs: dict[Path, set[int | None]] = {}
        """For each run its chosen steps, with None standing for all."""
        for path in self.request.ckpts:
            run, step = Run.holding(path)
            if run and step is not None:
                runs.setdefault(run.path, set()).add(step)
            elif any((path / name).exists() for name in ("config.json", "adapter_config.json")):
                await self.one_model(str(path))
            elif Run(path).exists:
                runs.setdefault(path.resolve(), set()).update(self.request.steps or [None])
            else:
                self.problems[f"{path} is not a run folder or a checkpoint; name the --out of an `abbel train`."] = None
        if len({path.name for path in runs}) < len(runs) and (self.request.out or self.ranks.size > 1):
            raise UserError("Two of the runs have the same folder name; rename one, or evaluate them apart.")
        seen: set[tuple[Path, int]] = set()
        while True:
            training = self.request.watch and self.ranks.on_leader(lambda: any(Run(path).is_training for path in runs))
            work = [
                pair for path, steps in runs.items() for pair in await self._new_work(Run(path), steps, seen, training)
            ]
            await self._play(work)
            if not training:
                return
            self.progress.begin("Waiting for the next checkpoint")
            await asyncio.sleep(WATCH_EVERY_S)

    async def _new_work(
        self, run: Run, chosen: set[int | None], seen: set[tuple[Path, int]], training: bool
    ) -> list[tuple["ModelUnderTest", EvalJob]]:
        from abbel_cli.runs.models import find_checkpoint

        recipe, work, saved = self.request.recipe_for(run), [], self.ranks.on_leader(run.checkpoints.steps)
        varied = {"vary": ",".join(sorted(self.request.vary))} if self.request.vary else {}
        stem = f"test-{Path(self.request.target).stem}" if self.request.target else "test"
        out = self.request.out or run.path / "eval" / folder_name(stem, {**self.request.flags, **varied})
        for step in sorted({step for step in chosen if step is not None} | ({0, *saved} if None in chosen else set())):
            coming = training and step not in saved and (step or run.info()["settings"]["warm_start_steps"])
            if (run.path, step) in seen or coming:
                continue
            seen.add((run.path, step))
            try:
                subject = find_checkpoint(run, step)
                subject.fingerprint()
            except (UserError, FileNotFoundError) as problem:
                if not (step in saved and self._was_pruned(run.checkpoints.path(step))):
                    self.problems[str(problem)] = None
                continue
            jobs = []
            with self._unless_pruned([subject]):
                jobs = await self.runner.jobs(recipe, self.request.flags, out, subject.name, subject, run)
            self._refuse_changed_inputs(run, jobs)
            work += [(subject, job) for job in jobs]
        return work

    def _refuse_changed_inputs(self, run: Run | None, jobs: Sequence[EvalJob]) -> None:
        """Refuses changed data, which could put training tasks into the test, and unnamed changes of code."""
        if run is None or not jobs:
            return
        trained, now = run.fingerprint(), jobs[0].fingerprint
        for file, digest in trained.data.items():
            if now.data.get(moved := relocated(file, run.path), digest) != digest:
                raise UserError(
                    f"The data in {moved} has changed since {run.path} was trained on it; "
                    "restore it, or name other data under another path."
                )
        if (edited := trained.edited_code(now)) and not self.request.target:
            raise UserError(
                f"The code in {edited} has changed since {run.path} was trained; "
                f"restore it from {run.path / 'code'}, or name {jobs[0].setup.target} as the TARGET to test with it."
            )

    def _was_pruned(self, checkpoint: Path) -> bool:
        if (gone := not checkpoint.exists()) and checkpoint not in self._pruned:
            self._pruned.add(checkpoint)
            self.progress.note(f"{checkpoint} was removed before it could be evaluated; raise --keep-checkpoints.")
        return gone

    @contextmanager
    def _unless_pruned(self, subjects: Sequence["ModelUnderTest"]) -> Iterator[None]:
        """Survives the removal of a checkpoint, which a run that is still training may do at any moment."""
        try:
            yield
        except Exception:
            if not any(self._was_pruned(subject.folder) for subject in subjects):
                raise

    async def _play(self, work: list[tuple["ModelUnderTest", EvalJob]]) -> None:
        if not work:
            return
        from abbel_cli.evaluation.engine_pool import EnginePool

        if self._pool is None:
            self.runner.refuse_idle([job for _, job in work], self.request.flags)
        if not (work := [(subject, job) for subject, job in work if job.missing]):
            return
        if self._pool is None:
            runs = self.runner.runs.values()
            rank = max([s.lora_rank for s, _ in work] + [run.info()["settings"]["lora_rank"] for run in runs])
            self._pool = self.clients.enter_context(
                EnginePool(self.clients, rank, max(j.setup.settings.context for _, j in work))
            )
        self.progress.begin("Evaluating", sum(len(job.missing) for _, job in work))
        size = EnginePool.at_once(work[0][1].setup.settings)
        for _, group in groupby(work, key=lambda pair: (pair[0].base, pair[1].setup.settings.precision)):
            pairs = list(group)
            for start in range(0, len(pairs), size):
                batch = pairs[start : start + size]
                while batch := [pair for pair in batch if pair[1].missing and not self._was_pruned(pair[0].folder)]:
                    with self._unless_pruned([subject for subject, _ in batch]):
                        async with self._pool.players(
                            [(subject, job.setup.settings) for subject, job in batch]
                        ) as players:
                            await self.runner.play([(job, player) for (_, job), player in zip(batch, players)])
