"""Ctrl-C and SIGTERM (pre-emption) both raise KeyboardInterrupt at once, except in sections that must finish."""

import asyncio
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = [signal.signal(number, handler) for number in _SIGNALS]
    try:
        yield
    finally:
        for number, old in zip(_SIGNALS, previous):
            signal.signal(number, old)


@contextmanager
def interruptible() -> Iterator[None]:
    """asyncio's own handler would wait for the next `await`, which may be a whole update away."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    with _handled_by(interrupt):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold signals back until the block ends."""
    received: list[int] = []
    with _handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


def run_interruptibly(job: Coroutine[Any, Any, T]) -> T:
    """The interrupt lands in whichever task is running, which asyncio would later report with a traceback."""

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), KeyboardInterrupt):
            loop.default_exception_handler(context)

    with interruptible(), asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(report)
        return runner.run(job)
