"""Describing a failure in the user's code without abbel's own frames."""

import asyncio
import os
from pathlib import Path
from traceback import TracebackException

from abbel_cli.util.errors import ServiceError
from abbel_cli.util.secrets import mask

_STANDARD = Path(asyncio.__file__).parents[1]
_MACHINERY = (_STANDARD / "asyncio", _STANDARD / "concurrent", _STANDARD / "importlib", Path(__file__).parents[1])
_HIDDEN = (*(f"{folder}{os.sep}" for folder in _MACHINERY), str(_STANDARD / "contextlib.py"), "<frozen")


class BrokenRule(Exception):
    """The user's code returned what it must not. Like an error that it raises, this is a fault."""

    def __init__(self, rule: str, detail: str) -> None:
        super().__init__(f"{rule}: {detail}")
        self.rule, self.detail = rule, detail


def describe_failure(error: BaseException) -> str:
    """Returns the error, its causes and the frames outside abbel. With none outside, all are shown."""
    if isinstance(error, ServiceError | BrokenRule):
        return mask(str(error))
    report = TracebackException.from_exception(error)
    if any(not frame.filename.startswith(_HIDDEN) for frame in report.stack) or isinstance(error, SyntaxError):
        link: TracebackException | None = report
        while link is not None:
            link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_HIDDEN)]
            link = link.__cause__ or link.__context__
    return mask("".join(line for line in report.format() if not line.startswith("Traceback (most")).rstrip())


def fault_site(description: str) -> str:
    """Returns what the descriptions of one fault have in common: their frames, or else their first words."""
    return "".join(line for line in description.splitlines() if line.startswith("  File")) or description[:40]
