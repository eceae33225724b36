"""Crossing between blocking code and the event loop."""

import asyncio
import atexit
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
_SLICES = 10
_LOOP_IN_USE = threading.Lock()


class Overdue(Exception):
    """A time limit passed. Unlike TimeoutError, the function cannot have raised it itself."""


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Awaits a function on a thread of its own. Unlike with `to_thread`, no pool fills and exit does not wait."""
    return await asyncio.wrap_future(in_background(lambda: function(*args, **kwargs)))


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns the result of a user's function, plain or async. A plain one may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await in_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


async def within(seconds: float, job: Coroutine[Any, Any, T]) -> T:
    """Returns the job's result, or Overdue. A stall of the event loop, as in an update, counts as a tenth of it."""
    task = asyncio.create_task(job)
    try:
        for _ in range(_SLICES):
            await asyncio.wait([task], timeout=seconds / _SLICES)
            if task.done():
                return task.result()
        raise Overdue
    finally:
        task.cancel()


@contextmanager
def process_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Lends the process's one event loop, so that a tool's `asyncio.Lock` still works in a later job.

    A job that runs beside another gets a loop of its own. Tasks that a job leaves behind are cancelled.
    """
    with ExitStack() as stack:
        if _LOOP_IN_USE.acquire(blocking=False):
            stack.callback(_LOOP_IN_USE.release)
            loop = _loop_of(os.getpid())
        else:
            loop = stack.enter_context(closing(asyncio.new_event_loop()))
        try:
            yield loop
        finally:
            if left := asyncio.all_tasks(loop):
                for task in left:
                    task.cancel()
                loop.run_until_complete(asyncio.gather(*left, return_exceptions=True))


@cache
def _loop_of(process: int) -> asyncio.AbstractEventLoop:
    atexit.register((loop := asyncio.new_event_loop()).close)
    return loop


def _run_on_process_loop(job: Coroutine[Any, Any, T]) -> T:
    with process_loop() as loop:
        return loop.run_until_complete(job)


def run_blocking(job: Coroutine[Any, Any, T], run: Callable[[Coroutine[Any, Any, T]], T] = _run_on_process_loop) -> T:
    """Runs a job to its end from plain code. Where an event loop is running already, the job gets a thread."""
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

    outcome = in_background(lambda: _run_on_process_loop(main()))
    try:
        return outcome.result()
    except KeyboardInterrupt:
        if not outcome.done():
            task = started.result()
            task.get_loop().call_soon_threadsafe(task.cancel)
            wait([outcome])  # A training job saves its last step first.
        raise


def in_background(function: Callable[[], T]) -> Future[T]:
    """Starts it on a thread of its own, which exit does not wait for."""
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


async def gather(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Does what `asyncio.gather` does, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future]) -> None:
    await asyncio.gather(*[task for task in tasks if task.cancel() or task.done()], return_exceptions=True)
