"""Playing what summary rows still need. Local and hosted models both come through here."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from math import fsum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from abbel_cli.agent.batch import play_all
from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import ModelPlayer, Player
from abbel_cli.agent.records import Episode
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.receipts import Tab
from abbel_cli.envs.base import Environment
from abbel_cli.envs.opening import example_game, open_environment
from abbel_cli.errors import AbbelError, UserError, require
from abbel_cli.evaluation.diagnosis import diagnose
from abbel_cli.evaluation.store import Cell, EvalStore
from abbel_cli.ranks.world import WORLD
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.folder import Run
from abbel_cli.runs.tracking import Tracker
from abbel_cli.seeds import derive_seed
from abbel_cli.settings.effects import changed_among, idle_settings, refuse_idle
from abbel_cli.settings.recipe import Recipe, Setup
from abbel_cli.settings.schema import EvalSettings
from abbel_cli.tracebacks import fault_site

if TYPE_CHECKING:
    from abbel_cli.evaluation.subjects import Subject

_MOST_FAILURES_SHOWN = 3


@dataclass
class RowJob:
    """Making one refuses, by name, any setting that differs from those of the row's stored episodes."""

    store: EvalStore
    cell: Cell
    setup: Setup[EvalSettings]
    env: Environment
    fingerprint: Fingerprint
    run: Run | None = None
    missing: list[int] = field(init=False)

    def __post_init__(self) -> None:
        values, free = self.setup.values(), [*self.setup.addresses(), *(["model"] if self.run else [])]
        self.missing = WORLD.on_leader(lambda: self.store.missing(self.cell, values, self.fingerprint, free))

    def record(self) -> dict[str, Any]:
        """Returns what the row's folder keeps of it. With its run's record, it needs no name to be known by."""
        record = {"settings": self.setup.values(), "fingerprint": asdict(self.fingerprint)}
        trained = (
            {"run": {name: self.run.info()[name] for name in ("id", "settings", "fingerprint")}} if self.run else {}
        )
        return {**record, "baselines": dict(self.env.baselines()), **trained}


class _RowPlay(Play):
    """An episode that ends up in its row's folder, as does each reply that a server gives for it."""

    def __init__(self, job: RowJob, player: Player, index: int) -> None:
        super().__init__(job.env, player, job.setup.settings, job.setup.settings.split, index)
        self.job = job
        job.cell.label(self.episode)

    async def run(self) -> Episode:
        with Tab(self.job.store.receipts, f"{self.job.cell.key} {self.episode.index}").running() as tab:
            episode = await super().run()
        if tab.costs:
            episode.metrics["api_cost"] = fsum(tab.costs)
        self.job.store.add(episode)
        return episode


async def served_player(settings: EvalSettings, clients: Clients) -> Player:
    """The model behind --base-url."""
    engine = await clients.model(
        str(settings.model), settings.base_url, settings.api_key_env, settings.reasoning_effort
    )
    writer = await clients.model(settings.belief_model) if settings.belief_model else None
    return ModelPlayer(engine, settings, writer)


def _look_up(store: EvalStore, cell: Cell, weights: str | None, run: Run | None) -> tuple[Cell, dict[str, Any]]:
    cell = store.stored_as(cell, weights, run)
    return cell, store.recorded_settings(cell)


class Rows:
    """The rows of one command, with the folders and environments that they share."""

    def __init__(self, clients: Clients) -> None:
        self.clients, self.progress = clients, clients.progress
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
        subject: "Subject | None" = None,
        run: Run | None = None,
    ) -> list[RowJob]:
        """Returns one for each of the environment's variants. `subject` is the model, unless a server plays."""
        setup, jobs = recipe.for_evaluation(flags), []
        self.clients.follow(setup.settings)
        if WORLD.size > 1 and (setup.settings.base_url or setup.settings.max_cost):
            raise UserError("Paid calls are counted in one process; drop --gpus, or --base-url and --max-cost.")
        if setup.settings.wandb and WORLD.leads:
            require("wandb", "wandb")
            self._tracked.setdefault(out, setup.settings)
        if run:
            self.runs.setdefault(out, run)
        if out not in self.stores:
            self.stores[out] = self.open_store(out)
        weights, step = (subject.fingerprint(), subject.step) if subject else (None, None)
        self._chats.add(chat := subject.chat(setup.settings.template_date) if subject else None)
        for variant in setup.env_class.variants(setup.env_settings):
            cell = Cell(
                setup.env_class.name, model, setup.settings.mode, step, run.name if run else None, dict(variant)
            )
            cell, recorded = WORLD.on_leader(partial(_look_up, self.stores[out], cell, weights, run))
            varied = (recipe.continuing(recorded) if recorded else recipe).for_evaluation({**flags, **variant})
            if (key := varied.target + varied.env_settings.model_dump_json()) not in self._envs:
                self._envs[key] = await self.open_environment(varied)
            fingerprint = Fingerprint.of(varied, self._envs[key], weights, chat.fingerprint if chat else None)
            jobs.append(RowJob(self.stores[out], cell, varied, self._envs[key], fingerprint, run))
        return jobs

    def refuse_idle(self, jobs: Sequence[RowJob], flags: Mapping[str, Any]) -> None:
        """Refuses a flag that would affect none of the rows, unless they continue stored ones."""
        if not jobs or any(len(job.missing) < job.setup.settings.episodes for job in jobs):
            return
        idle, given, effective = dict[str, str](), set[str](), set[str]()
        for job in jobs:
            own = {**idle_settings(job.setup.settings, self.clients.uses_servers), **job.env.idle_settings()}
            changed = changed_among(flags, job.setup.settings, job.setup.env_settings)
            idle, given, effective = idle | own, given | changed, effective | (changed - own.keys())
        refuse_idle(given - effective, idle)

    async def open_environment(self, setup: Setup[EvalSettings]) -> Environment:
        env = await open_environment(setup, self.clients)
        await example_game(env, setup.settings.split, self.clients)
        return env

    def open_store(self, out: Path) -> EvalStore:
        """What its replies have cost counts towards --max-cost, so repeating a command spends no more."""
        if not WORLD.leads:  # Only the leader writes to the folder; `play` hands it the other ranks' episodes.
            out = Path(self.clients.enter_context(TemporaryDirectory(prefix="abbel-")))
        store = self.clients.enter_context(EvalStore.open(out))
        for receipt in store.receipts.earlier.values():
            self.clients.wallet.count(receipt.model, receipt.completion)
        return store

    async def play_served(self, jobs: Sequence[RowJob]) -> None:
        cast = [(job, await served_player(job.setup.settings, self.clients)) for job in jobs if job.missing]
        total, missing = sum(job.setup.settings.episodes for job in jobs), sum(len(job.missing) for job in jobs)
        if missing < total:
            self.progress.note(f"{jobs[0].store.folder} already holds {total - missing} of the {total} episodes.")
        if cast:
            self.progress.begin("Evaluating", total, total - missing)
            await self.play(cast)

    async def play(self, cast: Sequence[tuple[RowJob, Player]]) -> None:
        """All the rows at once, task by task, so that a job which stops early leaves rows that can be compared."""
        for job, _ in cast:
            job.store.begin(job.cell, job.record())
        order = sorted((index, row) for row, (job, _) in enumerate(cast) for index in job.missing)
        plays = (_RowPlay(*cast[row], index) for index, row in WORLD.mine(order))
        handed_over: list[Episode] = []
        done = (lambda episode: self.progress.advance()) if WORLD.leads else handed_over.append
        try:
            await play_all(plays, cast[0][0].setup.settings.concurrency, done)
        except AbbelError:
            await self.clients.wallet.collect()
            self._tell_spending()
            raise
        stores = {job.cell.key: job.store for job, _ in cast}
        for episode in chain(*WORLD.gather(handed_over)):
            if WORLD.leads:
                stores[Cell.of(episode).key].add(episode)
                self.progress.advance()
        for job, _ in cast:
            job.missing = []
        for store in {job.store for job, _ in cast}:
            store.write_summary()

    def finish(self) -> list[dict[str, Any]]:
        """Every row of the folders."""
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
        if (totals := self.clients.wallet.totals())["replies"]:
            cost = f"cost {totals['cost']:.4f}" if "cost" in totals else "cost not reported"
            folders = ", ".join(map(str, self.stores))
            self.progress.note(f"{folders} holds {totals['replies']:,} replies: {totals['tokens']:,} tokens, {cost}.")
