"""Changes to the state of the whole process. A library call undoes them when it returns; the command keeps them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_undo: ContextVar[ExitStack | None] = ContextVar("undo", default=None)


@contextmanager
def restoring_process() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_undo.reset, _undo.set(stack))
        yield


def undo_after_call(function: Callable[..., Any], *args: Any) -> None:
    if stack := _undo.get():
        stack.callback(function, *args)


def set_for_call(owner: object, name: str, value: Any) -> None:
    undo_after_call(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
