"""The sandbox as its users see it: async calls, each run in a process of its own."""

import asyncio
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from abbel_cli.errors import ServiceError, UserError, first_line
from abbel_cli.sandbox.jail import HOW_TO_GET, Limits
from abbel_cli.sandbox.process import Outcome, evaluate_some

_TOOL_CHARACTERS = 4000


class Sandbox:
    """Runs Python with no network and none of the user's files or keys. It needs no closing.

    The code's failure is an `Outcome` with an `error`. The sandbox's own is a UserError where there is none to be
    had, and a ServiceError where one that worked does not start.
    """

    def __init__(self, limits: Limits | None = None, workers: int = 8) -> None:
        """`workers` processes run at once, each watched by a thread, so that a busy event loop changes no result."""
        self.limits = limits or Limits()
        self._threads = ThreadPoolExecutor(workers, "sandbox")
        self._works = False

    async def check(self) -> None:
        """Refuse, saying how to get one, unless a sandbox starts on this machine."""
        if not self._works:
            try:
                await self._in_one_process("", [], Limits())
            except ServiceError as error:
                raise UserError(f"Code runs only in a sandbox, and {first_line(error)}; {HOW_TO_GET}.") from None
            self._works = True

    async def run(self, code: str) -> Outcome:
        """Run a script. If its last statement is an expression, that value is printed."""
        await self.check()
        return (await self._in_one_process(code, [None], self.limits))[0]

    async def evaluate(self, source: str, expressions: Sequence[str], limits: Limits | None = None) -> list[Outcome]:
        """For each expression: execute the source afresh as a module, and bring back the expression's value."""
        await self.check()
        outcomes: list[Outcome] = []
        # After each kill the rest queue again, so that code that hangs does not keep a worker to itself.
        while rest := expressions[len(outcomes) :]:
            outcomes += await self._in_one_process(source, rest, limits or self.limits)
        return outcomes

    async def _in_one_process(self, source: str, expressions: Sequence[str | None], limits: Limits) -> list[Outcome]:
        abandoned = threading.Event()
        try:
            return await asyncio.wrap_future(
                self._threads.submit(evaluate_some, source, expressions, limits, abandoned)
            )
        except OSError as error:
            raise ServiceError(f"the sandbox did not start: {error}") from None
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
