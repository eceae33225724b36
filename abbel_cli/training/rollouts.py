"""The episodes of each training step, and of validation."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any, Generic, TypeVar

from abbel_cli.agent.episode import EpisodeRunner, play_all
from abbel_cli.agent.players import ModelPlayer, Player
from abbel_cli.core.engine import Engine
from abbel_cli.core.metrics import means
from abbel_cli.core.records import Episode, Task, task_key
from abbel_cli.core.settings import EvalSettings, TrainSettings
from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.distributed.stopping import gather_or_stop
from abbel_cli.engines.clients import Clients
from abbel_cli.engines.local import LocalEngine
from abbel_cli.envs.base import Environment
from abbel_cli.grading.base import BeliefGrader
from abbel_cli.grading.pairs import Ending, PairGrading
from abbel_cli.training.advantages import groups_of, is_tied
from abbel_cli.util.concurrency import cancel

T = TypeVar("T")
_REFILL_STRIDE = 10**9
"""Each round of refills draws from its own stretch of the stream of tasks."""


@dataclass
class RolloutPrefetcher(Generic[T]):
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
        grader: BeliefGrader | None,
        clients: Clients,
    ) -> None:
        self.env, self.engine, self.settings, self.grader, self.clients = env, engine, settings, grader, clients
        self.player = ModelPlayer(engine, settings, writer)
        self._prefetcher = RolloutPrefetcher(self._play, settings.staleness, settings.steps)

    async def take(self, step: int) -> list[Episode]:
        """Returns all of a step's episodes, however long."""
        if not self.settings.staleness:
            self._forget()
        size, ranks = self.settings.tasks_per_step, self.clients.ranks
        episodes = await gather_episodes(self._prefetcher.take(step), ranks)
        for refill in range(1, self.settings.refill_ties + 1):
            if (missing := size - sum(not is_tied(group) for group in groups_of(episodes))) <= 0:
                break
            episodes += await gather_episodes(self._play(step, refill, min(2 * missing, size)), ranks)
        return episodes

    def _forget(self) -> None:
        """Clears the KV caches, which change rounding, so that a step starts as in a run that resumed there."""
        for engine in (self.engine, *self.clients.local):
            engine.sampler.backend.clear_cache()

    async def close(self) -> None:
        await cancel(self._prefetcher.started.values())

    async def _play(self, step: int, refill: int = 0, tasks: int = 0) -> list[Episode]:
        settings, plays = self.settings, []
        first = refill * _REFILL_STRIDE + (step - 1) * settings.tasks_per_step
        for index in self.clients.ranks.local_share(range(first, first + (tasks or settings.tasks_per_step))):
            group = list[Ending]()
            for member in range(settings.group_size):
                grading = PairGrading(self.grader, self.engine, settings, group) if self.grader else None
                play = EpisodeRunner(self.env, self.player, settings, "train", index, member, grading)
                play.episode.model, play.episode.step, play.episode.group = settings.model or "", step, index
                plays.append(play)
        return await play_together(plays)


async def play_together(plays: Sequence[EpisodeRunner], concurrency: int | None = None) -> list[Episode]:
    await play_all(plays, concurrency or len(plays), lambda episode: None)
    return [play.episode for play in plays]


async def gather_episodes(own: Awaitable[list[Episode]], ranks: RankGroup) -> list[Episode]:
    """Returns every rank's episodes, in the order of their tasks. Groups stay whole on a rank, and so in order."""
    return sorted(chain(*await gather_or_stop(own, ranks)), key=lambda episode: episode.index)


class Validation:
    def __init__(self, env: Environment, settings: TrainSettings, test_tasks: list[Task], clients: Clients) -> None:
        """Plays the `validation` split under the training settings, passing over any of `test_tasks`."""
        self.env, self.settings, self.ranks = env, settings, clients.ranks
        tested = {task_key(task) for task in test_tasks}
        candidates = islice(count(), 50 * settings.eval_episodes)
        apart = (index for index in candidates if task_key(env.draw("validation", index, settings.seed)) not in tested)
        self.indices = list(islice(apart, settings.eval_episodes))
        if len(self.indices) < settings.eval_episodes:
            clients.progress.note(
                "The test uses nearly every task that there is, so validation cannot be kept apart from it."
            )
            self.indices = list(range(settings.eval_episodes))

    async def run(self, player: Player) -> dict[str, Any]:
        plays = [
            EpisodeRunner(self.env, player, self.settings, "validation", index)
            for index in self.ranks.local_share(self.indices)
        ]
        episodes = await gather_episodes(play_together(plays, EvalSettings().concurrency), self.ranks)
        return {f"val_{name}": value for name, value in means(episodes).items()}
