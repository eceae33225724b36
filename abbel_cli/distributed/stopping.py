"""Stops all ranks together: on a signal, at one point so that they can save, or soon after any of them dies."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

import psutil
import torch
import torch.distributed as dist

from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.util.concurrency import cancel
from abbel_cli.util.interrupts import handled_by

T = TypeVar("T")
_LOOK_EVERY_S = 0.2


class StoppedTogether(KeyboardInterrupt):
    """Raised on every rank at once."""


@contextmanager
def on_orderly_end(action: Callable[[], None]) -> Iterator[None]:
    """Runs the action after the block, unless that failed. A stop of all ranks together is no failure."""
    try:
        yield
    except StoppedTogether:
        action()
        raise
    action()


@contextmanager
def stopping_together(ranks: RankGroup) -> Iterator[None]:
    """Holds signals for `gather_or_stop`. A second changes nothing: both a scheduler and torchrun may send one."""
    with handled_by(lambda number, frame: setattr(ranks, "signalled", True)) if ranks.size > 1 else nullcontext():
        yield


async def gather_or_stop(work: Awaitable[T], ranks: RankGroup) -> list[T]:
    """Returns every rank's result. A rank that has had a signal drops its work, and then all stop."""
    if ranks.size == 1:
        return [await work]
    task = asyncio.ensure_future(work)
    try:
        while not (task.done() or ranks.signalled):
            await asyncio.wait([task], timeout=_LOOK_EVERY_S)
        own = [] if ranks.signalled else [task.result()]
    finally:
        await cancel([task])
    results = [result for part in ranks.all_gather(own) for result in part]
    if len(results) < ranks.size:
        raise StoppedTogether
    return results


LOST = "Another rank has stopped, so this one stops too; repeat the command to continue from the last checkpoint."
_EVERY_S = 1.0
_SILENCE = timedelta(seconds=45)


@contextmanager
def heartbeat() -> Iterator[None]:
    group, launcher, finished = dist.new_group(backend="gloo", timeout=_SILENCE), os.getppid(), threading.Event()

    def beat() -> None:
        while os.getppid() == launcher:
            all_finished = torch.tensor(int(finished.wait(_EVERY_S)))
            try:
                dist.all_reduce(all_finished, dist.ReduceOp.MIN, group)
            except RuntimeError:
                break
            if all_finished:
                return
        print(f"Error: {LOST}", file=sys.stderr, flush=True)
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os._exit(1)

    def finish() -> None:
        finished.set()
        thread.join()

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        with on_orderly_end(finish):
            yield
    except RuntimeError:
        # A collective that lost its peer raises first. If that is the cause, the heartbeat will say it plainly.
        thread.join(3 * _EVERY_S)
        raise
