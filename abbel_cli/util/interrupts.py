"""Ctrl-C and SIGTERM (pre-emption) both raise KeyboardInterrupt at once, except in sections that must finish."""

import asyncio
import signal
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, TypeVar

from abbel_cli.util.concurrency import process_loop

T = TypeVar("T")
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def handled_by(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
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
    """Raises KeyboardInterrupt at once. asyncio's own handler would wait for the next `await`, a whole update away."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt

    with handled_by(interrupt):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds signals back until the block ends."""
    received: list[int] = []
    with handled_by(lambda number, frame: received.append(number)):
        yield
    if received:
        signal.raise_signal(received[0])


def run_interruptibly(job: Coroutine[Any, Any, T]) -> T:
    """Runs a job that unwinds to its end wherever an interrupt lands, and saves what it can. A second stops that."""
    raised: list[KeyboardInterrupt] = []

    def stop() -> None:
        if not task.cancelling():
            task.cancel()

    def interrupt(number: int, frame: FrameType | None) -> None:
        raised.append(KeyboardInterrupt())
        in_loop = frame and frame.f_globals.get("__name__", "").startswith(("asyncio", "selectors"))
        if in_loop or asyncio.current_task(loop) is not task:  # An episode would survive it as a library's own error.
            loop.call_soon_threadsafe(stop)
        if not in_loop or len(raised) > 1:  # In the loop's own code, an exception could lose a task for good.
            raise raised[-1]

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), KeyboardInterrupt):
            loop.default_exception_handler(context)

    def swallowed(failure: Any) -> None:
        """Stops the job for an interrupt that was raised in a finalizer, where Python drops it."""
        if failure.exc_value in raised:
            loop.call_soon_threadsafe(stop)
        else:
            usual_hook(failure)

    with process_loop() as loop, ExitStack() as stack:
        usual_hook, sys.unraisablehook = sys.unraisablehook, swallowed
        stack.callback(setattr, sys, "unraisablehook", usual_hook)
        loop.set_exception_handler(report)
        task = loop.create_task(job)
        ended = asyncio.gather(task, return_exceptions=True)
        with handled_by(interrupt):
            while not task.done():
                try:
                    loop.run_until_complete(ended)
                except KeyboardInterrupt:  # It leaves the loop anew from each task that waited for the one that it hit.
                    if len(raised) > 1:
                        raise
                    stop()
        if raised:
            raise KeyboardInterrupt
        return task.result()
