"""Playing many episodes at once."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from abbel_cli.agent.episode import Play
from abbel_cli.agent.records import Episode
from abbel_cli.errors import AbbelError

T = TypeVar("T")
_OBJECTS_PER_COLLECTION = 20_000


async def gather(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future]) -> None:
    await asyncio.gather(*[task for task in tasks if task.cancel() or task.done()], return_exceptions=True)


async def play_all(plays: Iterable[Play], concurrency: int, done: Callable[[Episode], None]) -> None:
    """Run the plays, `concurrency` at a time. One error costs its episode; errors in most of them stop the job."""
    waiting = iter(plays)
    started = errors = 0
    last_error = ""

    def check(limit: float) -> None:
        if errors > limit:
            raise AbbelError(f"{errors} of {started} episodes failed, the last with:\n{last_error}")

    async def worker() -> None:
        nonlocal started, errors, last_error
        await asyncio.sleep(0)
        for play in waiting:
            started += 1
            episode = await play.run()
            if episode.error:
                errors, last_error = errors + 1, episode.error
            done(episode)
            check(max(started / 2, 8))
            await asyncio.sleep(0)

    with _fewer_collections():
        await gather(worker() for _ in range(concurrency))
    check(started / 2)


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Transcripts only grow. At Python's own pace, searching them for garbage takes a third of the loop's time."""
    before = gc.get_threshold()
    if not 0 < before[0] < _OBJECTS_PER_COLLECTION:  # Switched off, or another batch is playing.
        yield
        return
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*before)
