"""The sandbox as its users see it: async calls, each run in a process of its own."""

import asyncio
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from abbel_cli.sandbox.jail import JAILS, Limits
from abbel_cli.sandbox.process import Outcome, evaluate_some
from abbel_cli.util.errors import ServiceError, UserError, first_line

_TOOL_CHARACTERS = 4000
_NO_START = "the sandbox did not start: "


class Sandbox:
    """Runs Python with no network and none of the user's files or keys. It needs no closing.

    The code's failure is an `Outcome` with an `error`. The sandbox's own is a UserError where there is none to be
    had, and a ServiceError where one that worked does not start.
    """

    def __init__(self, limits: Limits | None = None, workers: int = 8) -> None:
        """Runs `workers` processes at once, each watched by a thread, so that a busy event loop changes no result."""
        self.limits = limits or Limits()
        self._threads = ThreadPoolExecutor(workers, "sandbox")
        self.jail: str | None = None
        """The name of the jail in use, once one has been seen to start."""

    async def check(self) -> None:
        """Finds a jail that starts on this machine, or refuses with the cause of each one's failure."""
        if sys.platform != "linux":
            raise UserError("Code from models and datasets runs only in a sandbox, which needs Linux; use a Linux VM.")
        causes = []
        for name in () if self.jail else JAILS:
            try:
                await self._in_one_process("", [], Limits(), name)
            except ServiceError as error:
                causes.append(f"{name}: {first_line(error).removeprefix(_NO_START)}")
            else:
                self.jail = name
                break
        if not self.jail:
            raise UserError(
                f"Code runs only in a sandbox, and none starts here ({'; '.join(causes)}); it needs Landlock "
                "(Linux 5.13), or bubblewrap 0.7 with user namespaces, as docs/sandbox.md explains."
            )

    async def run(self, code: str) -> Outcome:
        """Runs a script. If its last statement is an expression, that value is printed."""
        await self.check()
        return (await self._in_one_process(code, [None], self.limits))[0]

    async def evaluate(self, source: str, expressions: Sequence[str], limits: Limits | None = None) -> list[Outcome]:
        """Executes the source afresh as a module for each expression, and returns the expressions' values."""
        await self.check()
        outcomes: list[Outcome] = []
        # After each kill the rest queue again, so that code that hangs does not keep a worker to itself.
        while rest := expressions[len(outcomes) :]:
            outcomes += await self._in_one_process(source, rest, limits or self.limits)
        return outcomes

    async def _in_one_process(
        self, source: str, expressions: Sequence[str | None], limits: Limits, jail: str | None = None
    ) -> list[Outcome]:
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._threads.submit(
                    evaluate_some, JAILS[jail or str(self.jail)], source, expressions, limits, abandoned
                )
            )
        except (OSError, ServiceError) as error:
            raise ServiceError(f"{_NO_START}{error}") from None
        finally:
            abandoned.set()


@cache
def _shared() -> Sandbox:
    return Sandbox()


async def python_tool(code: str) -> str:
    """Run a Python script and return what it prints. It has no network, and nothing is kept between calls."""
    outcome = await _shared().run(code)
    parts = (_clipped(outcome.output.rstrip()), outcome.error and _clipped(f"Error: {outcome.error}"))
    return "\n".join(part for part in parts if part) or "(no output)"


def _clipped(text: str) -> str:
    return text if len(text) <= _TOOL_CHARACTERS else f"{text[:_TOOL_CHARACTERS]}\n(the rest is cut off)"
