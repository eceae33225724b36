"""The episodes of each training step."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, TypeVar

from abbel_cli.agent.batch import cancel, play_all
from abbel_cli.agent.episode import Play
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.agent.records import Episode
from abbel_cli.engines.base import Engine
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.local import LocalEngine
from abbel_cli.envs.base import Environment
from abbel_cli.grading.case import Grader
from abbel_cli.grading.pairs import PairGrading
from abbel_cli.ranks.stopping import gathered
from abbel_cli.ranks.world import WORLD
from abbel_cli.settings.schema import TrainSettings

T = TypeVar("T")


@dataclass
class Ahead(Generic[T]):
    """Plays the next `staleness` steps, up to the `last`, beside the one that is waited for."""

    play: Callable[[int], Coroutine[Any, Any, T]]
    staleness: int
    last: int
    started: dict[int, asyncio.Task[T]] = field(default_factory=dict)

    async def take(self, step: int) -> T:
        for ahead in range(step, min(step + self.staleness, self.last) + 1):
            if ahead not in self.started:
                self.started[ahead] = asyncio.create_task(self.play(ahead))
        return await self.started.pop(step)


class Rollouts:
    """A step's tasks and seeds follow from its number alone, so resuming needs no other state."""

    def __init__(
        self,
        env: Environment,
        engine: LocalEngine,
        settings: TrainSettings,
        writer: Engine | None,
        grader: Grader | None,
        clients: Clients,
    ) -> None:
        self.env, self.engine, self.settings, self.grader, self.clients = env, engine, settings, grader, clients
        self.player = ModelPlayer(engine, settings, writer)
        self._ahead = Ahead(self._play, settings.staleness, settings.steps)

    async def take(self, step: int) -> list[Episode]:
        """All of a step's episodes, however long."""
        if not self.settings.staleness:
            self._forget()
        return await pooled(self._ahead.take(step))

    def _forget(self) -> None:
        """What a model has cached changes its rounding, so a step starts as it would in a run that resumed there."""
        for engine in (self.engine, *self.clients.local):
            engine.sampler.backend.clear_cache()

    async def close(self) -> None:
        await cancel(self._ahead.started.values())

    async def _play(self, step: int) -> list[Episode]:
        settings, plays = self.settings, []
        for index in WORLD.mine(range((step - 1) * settings.tasks_per_step, step * settings.tasks_per_step)):
            for member in range(settings.group_size):
                grading = PairGrading(self.grader, self.engine, settings) if self.grader else None
                play = Play(self.env, self.player, settings, "train", index, member, grading)
                play.episode.model, play.episode.step, play.episode.group = settings.model or "", step, index
                plays.append(play)
        return await play_together(plays)


async def play_together(plays: Sequence[Play], concurrency: int | None = None) -> list[Episode]:
    await play_all(plays, concurrency or len(plays), lambda episode: None)
    return [play.episode for play in plays]


async def pooled(own: Awaitable[list[Episode]]) -> list[Episode]:
    """Every rank's episodes, in the order of their tasks. Groups stay whole on a rank, so each keeps its order."""
    return sorted(chain(*await gathered(own)), key=lambda episode: episode.index)
