"""Playing many episodes at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from abbel_cli.agent.episode import Play
from abbel_cli.agent.records import Episode
from abbel_cli.errors import AbbelError

T = TypeVar("T")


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
            if episode.failed:
                errors, last_error = errors + 1, episode.error or ""
            done(episode)
            check(max(started / 2, 8))
            await asyncio.sleep(0)

    await gather(worker() for _ in range(concurrency))
    check(started / 2)
