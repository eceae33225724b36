"""Playing what summary rows still need. Local and hosted models both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from math import fsum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from abbel_cli.agent.episode import EpisodeRunner, check_budget, play_all
from abbel_cli.agent.players import ModelPlayer, Player
from abbel_cli.core.diagnosis import diagnose
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.records import Episode
from abbel_cli.core.settings import EvalSettings
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.costs import EpisodeRequests
from abbel_cli.envs.base import Environment
from abbel_cli.envs.setup import Setup, example_game, open_environment
from abbel_cli.evaluation.store import EvalStore, RowId
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.folder import Run
from abbel_cli.runs.idle_settings import changed_among, idle_settings, refuse_idle
from abbel_cli.runs.monitor import EvalMonitor
from abbel_cli.runs.recipe import Recipe
from abbel_cli.runs.tracking import Tracker
from abbel_cli.util.errors import AbbelError, UserError, require
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.sequences import combinations_of
from abbel_cli.util.tracebacks import fault_site

if TYPE_CHECKING:
    from abbel_cli.runs.models import ModelUnderTest

_MOST_FAILURES_SHOWN = 3


@dataclass
class EvalJob:
    """One summary row, with all that is needed to play it."""

    store: EvalStore
    row_id: RowId
    setup: Setup[EvalSettings]
    env: Environment
    fingerprint: Fingerprint
    run: Run | None = None
    missing: list[int] = field(default_factory=list)

    def find_missing(self) -> list[int]:
        """Returns the tasks still to play. It refuses any setting that differs from the stored episodes'."""
        values, free = self.setup.values(), [*self.setup.addresses(), *(["model"] if self.run else [])]
        return self.store.missing(self.row_id, values, self.fingerprint, free)

    def record(self) -> dict[str, Any]:
        """Returns what the row's folder keeps of it. With its run's record, it needs no name to be known by."""
        record = {"settings": self.setup.values(), "fingerprint": asdict(self.fingerprint)}
        trained = (
            {"run": {name: self.run.info()[name] for name in ("id", "settings", "fingerprint")}} if self.run else {}
        )
        record["keeps_history"] = self.setup.settings.memory.keeps_history
        return {**record, "baselines": dict(self.env.baselines()), **trained}


class _StoredEpisode(EpisodeRunner):
    """An episode that ends up in its row's folder, as does each reply that a server gives for it."""

    def __init__(self, job: EvalJob, player: Player, index: int) -> None:
        super().__init__(job.env, player, job.setup.settings, job.setup.settings.split, index)
        self.job = job
        job.row_id.label(self.episode)

    async def run(self) -> Episode:
        with EpisodeRequests(
            self.job.store.reply_cache, f"{self.job.row_id.key} {self.episode.index}"
        ).running() as requests:
            episode = await super().run()
        if requests.costs:
            episode.metrics["api_cost"] = fsum(requests.costs)
        self.job.store.add(episode)
        return episode


async def served_player(settings: EvalSettings, clients: Clients) -> ModelPlayer:
    """Returns the model behind --base-url."""
    engine = await clients.model(
        str(settings.model), settings.base_url, settings.api_key_env, settings.reasoning_effort
    )
    writer = await clients.model(settings.belief_model) if settings.belief_model else None
    return ModelPlayer(engine, settings, writer)


def _look_up(store: EvalStore, row_id: RowId, weights: str | None, run: Run | None) -> tuple[RowId, dict[str, Any]]:
    row_id = store.stored_as(row_id, weights, run)
    return row_id, store.recorded_settings(row_id)


class EvalRunner:
    """The rows of one command, with the folders and environments that they share."""

    def __init__(self, clients: Clients, vary: Mapping[str, Sequence[Any]] = {}) -> None:
        self.vary = {name: values for name, values in vary.items() if name != "model"}
        self.clients, self.progress, self.ranks = clients, clients.progress, clients.ranks
        self.stores: dict[Path, EvalStore] = {}
        self.runs: dict[Path, Run] = {}
        """For each folder, the run that it is about."""
        self._tracked: dict[Path, EvalSettings] = {}
        self._envs: dict[str, Environment] = {}
        self._chats: set[object] = set()
        """Kept, so that checkpoints share their tokenizer."""

    async def jobs(
        self,
        recipe: Recipe,
        flags: Mapping[str, Any],
        out: Path,
        model: str,
        subject: "ModelUnderTest | None" = None,
        run: Run | None = None,
    ) -> list[EvalJob]:
        """Returns one for each of the environment's variants. `subject` is the model, unless a server plays."""
        variants, jobs = self._variants(recipe, flags), []
        setup = variants[0][2]
        self.clients.follow(setup.settings)
        if self.ranks.size > 1 and (setup.settings.base_url or setup.settings.max_cost):
            raise UserError("Paid calls are counted in one process; drop --gpus, or --base-url and --max-cost.")
        if setup.settings.wandb and self.ranks.is_leader:
            require("wandb", "wandb")
            self._tracked.setdefault(out, setup.settings)
        if run:
            self.runs.setdefault(out, run)
        if out not in self.stores:
            self.stores[out] = self.open_store(out)
        weights, step = (subject.fingerprint(), subject.step) if subject else (None, None)
        self._chats.add(chat := subject.chat(setup.settings.template_date) if subject else None)
        for variant, varied_flags, setup in variants:
            row_id = RowId(
                setup.env_class.name, model, setup.settings.mode_name, step, run.name if run else None, dict(variant)
            )
            row_id, recorded = self.ranks.on_leader(partial(_look_up, self.stores[out], row_id, weights, run))
            varied = (recipe.continuing(recorded) if recorded else recipe).for_evaluation(varied_flags)
            if (key := varied.target + varied.env_settings.model_dump_json()) not in self._envs:
                self._envs[key] = await self.open_environment(varied)
            if varied.settings.memory.fits_budget:
                game = await example_game(self._envs[key], varied.settings.split, self.clients)
                check_budget(game, varied.settings, chat or TokenCounter())
            fingerprint = Fingerprint.of(varied, self._envs[key], weights, chat.fingerprint if chat else None)
            jobs.append(EvalJob(self.stores[out], row_id, varied, self._envs[key], fingerprint, run))
            jobs[-1].missing = self.ranks.on_leader(jobs[-1].find_missing)
        return jobs

    def _variants(
        self, recipe: Recipe, flags: Mapping[str, Any]
    ) -> list[tuple[dict[str, Any], dict[str, Any], Setup[EvalSettings]]]:
        """Returns each row's variant, flags and settings: `--vary` crossed with the environment's own variants."""
        rows = {}
        for chosen in combinations_of(self.vary):
            setup = recipe.for_evaluation({**flags, **chosen})
            typed = {name: setup.values()[name] for name in chosen if name != "mode"}
            for own in setup.env_class.variants(setup.env_settings):
                rows[setup.settings.mode, str(typed | dict(own))] = typed | dict(own), {**flags, **chosen, **own}, setup
        return list(rows.values())

    def refuse_idle(self, jobs: Sequence[EvalJob], flags: Mapping[str, Any]) -> None:
        """Refuses a flag that would affect none of the rows, unless they continue stored ones."""
        if not jobs or any(len(job.missing) < job.setup.settings.episodes for job in jobs):
            return
        idle, given, effective = dict[str, str](), set[str](), set[str]()
        for job in jobs:
            own = {**idle_settings(job.setup.settings, self.clients.uses_servers), **job.env.idle_settings()}
            changed = changed_among({*flags, *self.vary}, job.setup.settings, job.setup.env_settings)
            idle, given, effective = idle | own, given | changed, effective | (changed - own.keys())
        refuse_idle(given - effective, idle)

    async def open_environment(self, setup: Setup[EvalSettings]) -> Environment:
        env = await open_environment(setup, self.clients)
        await example_game(env, setup.settings.split, self.clients)
        return env

    def open_store(self, out: Path) -> EvalStore:
        """Opens a folder, and counts its replies towards --max-cost, so that repeating a command spends no more."""
        if not self.ranks.is_leader:  # Only the leader writes to the folder; `play` hands it the other ranks' episodes.
            out = Path(self.clients.enter_context(TemporaryDirectory(prefix="abbel-")))
        store = self.clients.enter_context(EvalStore.open(out))
        for cached in store.reply_cache.earlier.values():
            self.clients.costs.count(cached.model, cached.completion)
        return store

    async def play_served(self, jobs: Sequence[EvalJob]) -> None:
        cast = [(job, await served_player(job.setup.settings, self.clients)) for job in jobs if job.missing]
        total, missing = sum(job.setup.settings.episodes for job in jobs), sum(len(job.missing) for job in jobs)
        if missing < total:
            self.progress.note(f"{jobs[0].store.folder} already holds {total - missing} of the {total} episodes.")
        if cast:
            self.progress.begin("Evaluating", total, total - missing)
            await self.play(cast)

    async def play(self, cast: Sequence[tuple[EvalJob, Player]]) -> None:
        """Plays all the rows at once, task by task, so that a job which stops early leaves comparable rows."""
        for job, _ in cast:
            job.store.begin(job.row_id, job.record())
        order = sorted((index, row) for row, (job, _) in enumerate(cast) for index in job.missing)
        plays = (_StoredEpisode(*cast[row], index) for index, row in self.ranks.local_share(order))
        handed_over: list[Episode] = []
        done = EvalMonitor(self.progress).add if self.ranks.is_leader else handed_over.append
        try:
            await play_all(plays, cast[0][0].setup.settings.concurrency, done)
        except AbbelError:
            await self.clients.costs.collect()
            self._tell_spending()
            raise
        stores = {job.row_id.key: job.store for job, _ in cast}
        for episode in chain(*self.ranks.all_gather(handed_over)):
            if self.ranks.is_leader:
                stores[RowId.of(episode).key].add(episode)
                self.progress.advance()
        for job, _ in cast:
            job.missing = []
        for store in {job.store for job, _ in cast}:
            store.write_summary()

    def finish(self) -> list[dict[str, Any]]:
        """Returns every row of the folders."""
        rows = {out: store.rows() for out, store in self.stores.items()}
        for out, settings in self._tracked.items():
            run = self.runs.get(out)
            name = f"{run.name}/{out.name}" if run else out.name
            identity = f"{derive_seed(str(out.resolve()), run.info()['id'] if run else ''):x}"
            with Tracker(settings.wandb_project, identity, out, name, settings.model_dump(), self.progress) as tracker:
                tracker.log_summary(rows[out])
        self._tell_spending()
        everything = [row for some in rows.values() for row in some]
        if errors := sum(row["errors"] for row in everything):
            self.progress.note(
                f"Episodes that an outage ended are left out of the means ({errors}); repeat the command to play them."
            )
        failures = {fault_site(error): error for store in self.stores.values() for error in store.failures()}
        for error in list(failures.values())[:_MOST_FAILURES_SHOWN]:
            self.progress.note(f"An episode failed with\n{error}")
        for advice in diagnose(everything).values():
            self.progress.note(advice)
        return everything

    def _tell_spending(self) -> None:
        if (totals := self.clients.costs.totals())["replies"]:
            cost = f"cost {totals['cost']:.4f}" if "cost" in totals else "cost not reported"
            folders = ", ".join(map(str, self.stores))
            self.progress.note(f"{folders} holds {totals['replies']:,} replies: {totals['tokens']:,} tokens, {cost}.")
