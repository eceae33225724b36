"""Crossing between blocking code and the event loop."""

import asyncio
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from contextvars import copy_context
from typing import Any, TypeVar

T = TypeVar("T")
_SLICES = 10


class Overdue(Exception):
    """A time limit passed. Unlike TimeoutError, the function cannot have raised it itself."""


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Like `asyncio.to_thread`, but with a thread of its own: no pool fills up, and exit does not wait for it."""
    return await asyncio.wrap_future(in_background(lambda: function(*args, **kwargs)))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a user's function, plain or async. A plain one may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


async def within(seconds: float, job: Coroutine[Any, Any, T]) -> T:
    """The job's result, or Overdue. A stall of the event loop, such as an update, counts as a tenth of the limit."""
    task = asyncio.create_task(job)
    try:
        for _ in range(_SLICES):
            await asyncio.wait([task], timeout=seconds / _SLICES)
            if task.done():
                return task.result()
        raise Overdue
    finally:
        task.cancel()


def run_blocking(job: Coroutine[Any, Any, T], run: Callable[[Coroutine[Any, Any, T]], T] = asyncio.run) -> T:
    """Run a job to its end from plain code. Where an event loop is running already, it gets a thread and its own."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        return _run_beside(job)
    return run(job)


def _run_beside(job: Coroutine[Any, Any, T]) -> T:
    started: Future[asyncio.Task[T]] = Future()

    async def main() -> T:
        started.set_result(task := asyncio.create_task(job))
        return await task

    outcome = in_background(lambda: asyncio.run(main()))
    try:
        return outcome.result()
    except KeyboardInterrupt:
        if not outcome.done():
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            wait([outcome])  # A training job saves its last step first.
        raise


def in_background(function: Callable[[], T]) -> Future[T]:
    """Start it on a thread of its own, which exit does not wait for."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except (StopIteration, SystemExit) as error:  # asyncio cannot deliver the one, and would stop for the other.
            outcome.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=copy_context().run, args=(work,), daemon=True).start()
    return outcome
