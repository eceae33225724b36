"""Playing what one summary row still needs. Local and hosted models both come through here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from abbel_cli.agent.batch import play_all
from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import Player
from abbel_cli.agent.records import Episode
from abbel_cli.envs.base import Environment
from abbel_cli.evaluation.store import Cell, EvalStore
from abbel_cli.progress import Progress
from abbel_cli.settings.recipe import Setup
from abbel_cli.settings.schema import EvalSettings


@dataclass
class RowJob:
    """Making one refuses, by name, any setting that differs from those of the row's stored episodes."""

    store: EvalStore
    cell: Cell
    setup: Setup[EvalSettings]
    env: Environment
    weights: str | None = None
    """The fingerprint of a local model."""
    missing: list[int] = field(init=False)

    def __post_init__(self) -> None:
        free = [*self.setup.addresses(), *(["model"] if self.cell.run else [])]
        self.missing = self.store.missing(self.cell, self.settings, self.env.data_files(), free)

    @property
    def settings(self) -> dict[str, Any]:
        return {**self.setup.values(), "weights": self.weights}


async def play_rows(jobs: Sequence[tuple[RowJob, Player]], progress: Progress) -> None:
    """All the rows at once, within the first one's concurrency. Equal indices are equal tasks in every row."""
    stores: dict[int, EvalStore] = {}
    for job, _ in jobs:
        job.store.begin(job.cell, job.settings, job.env.data_files(), job.env.baselines())

    def plays() -> Iterator[Play]:
        for job, player in jobs:
            for index in job.missing:
                play = Play(job.env, player, job.setup.settings, "test", index)
                job.cell.label(play.episode)
                stores[id(play.episode)] = job.store
                yield play

    def done(episode: Episode) -> None:
        stores.pop(id(episode)).add(episode)
        progress.advance()

    await play_all(plays(), jobs[0][0].setup.settings.concurrency, done)
    for job, _ in jobs:
        job.missing = []
        job.store.write_summary()
