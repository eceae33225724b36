"""Ctrl-C and SIGTERM on several ranks. Saving is a collective, so all must stop at the same point."""

import asyncio
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager, nullcontext
from typing import TypeVar

from abbel_cli.agent.batch import cancel
from abbel_cli.interrupts import handled_by
from abbel_cli.ranks.world import WORLD

T = TypeVar("T")
_LOOK_EVERY_S = 0.2
_received: list[int] = []


class StoppedTogether(KeyboardInterrupt):
    """Raised on every rank at once."""


@contextmanager
def stopping_together() -> Iterator[None]:
    """Signals wait for `gathered`. A second changes nothing, since both a scheduler and torchrun may send one."""
    with handled_by(lambda number, frame: _received.append(number)) if WORLD.size > 1 else nullcontext():
        yield


async def gathered(work: Awaitable[T]) -> list[T]:
    """Every rank's result. A rank that has had a signal drops its work, and then all stop."""
    if WORLD.size == 1:
        return [await work]
    task = asyncio.ensure_future(work)
    try:
        while not (task.done() or _received):
            await asyncio.wait([task], timeout=_LOOK_EVERY_S)
        own = [] if _received else [task.result()]
    finally:
        await cancel([task])
    results = [result for part in WORLD.gather(own) for result in part]
    if len(results) < WORLD.size:
        raise StoppedTogether
    return results
