"""Scoring a submission. It and the reference run in separate sandboxes, and their values are compared out here."""

import ast
import asyncio
import re
import textwrap
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from abbel_cli import Progress, Sandbox, Task
from abbel_cli.sandbox import Limits, Outcome

_SLOWER_REFERENCE = 10
_FENCED = re.compile(r"^[ \t]*```+ ?(\w*)[ \t\r]*\n(.*?)(?:```+[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)
_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)


def unfenced(submission: str) -> str:
    """The first block that is marked as Python, else the first block, else all of it."""
    blocks = _FENCED.findall(submission)
    code = [block for language, block in blocks if language.lower() in ("python", "python3", "py")]
    return textwrap.dedent(next(iter(code or [block for _, block in blocks]), submission))


def equal(first: Any, second: Any) -> bool:
    """Python's own equality. A comparison that raises, as one of arrays does, is a failure."""
    try:
        return bool(first == second)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return False


@dataclass(frozen=True)
class Check:
    """One test. In `f(2) == 4`, only `f(2)` enters the sandbox: the code must not see the 4, or decide the `==`."""

    expression: str
    compares: bool = False
    """Whether the expression is a tuple of the operands that are not in `constants`."""
    constants: tuple[Any, ...] = ()

    @classmethod
    def of(cls, test: str) -> "Check":
        with suppress(*_UNPARSABLE):
            match ast.parse(test.strip(), mode="eval").body if "==" in test else None:
                case ast.Compare(left, [ast.Eq()], [right]):
                    computed, constants = [], []
                    for side in (left, right):
                        try:
                            constants.append(ast.literal_eval(side))
                        except ValueError:
                            computed.append(side)
                    return cls(ast.unparse(ast.Tuple(computed)), True, tuple(constants))
        return cls(test.strip())

    def finish(self, outcome: Outcome) -> Outcome:
        """The outcome of the whole test, without what was printed."""
        if outcome.error is not None or not self.compares:
            return replace(outcome, output="")
        if not (isinstance(outcome.value, tuple) and len(outcome.value) + len(self.constants) == 2):
            return Outcome(error="its result could not be read")
        return Outcome(equal(*outcome.value, *self.constants))


@dataclass(frozen=True)
class Verdict:
    faults: dict[str, str | None]
    """For each test, why it failed; None if it passed."""

    @property
    def pass_rate(self) -> float:
        return sum(fault is None for fault in self.faults.values()) / len(self.faults)

    @property
    def cause(self) -> str | None:
        """The first failure."""
        return next((f"in {name}, {fault}" for name, fault in self.faults.items() if fault), None)


class Scorer:
    """Serves a whole job, and runs each reference once."""

    def __init__(self, seconds: float = 1.0, progress: Progress | None = None) -> None:
        self.sandbox, self.progress = Sandbox(Limits(seconds=seconds)), progress or Progress()
        self._references: dict[tuple[str, ...], list[Outcome]] = {}
        self._running: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def score(self, task: Task, submission: str) -> Verdict:
        checks = [Check.of(test) for test in task["test_cases"].values()]
        expected = await self._expected(task, checks)
        found = await self._run(unfenced(submission), checks, self.sandbox.limits)
        return _verdict(task, expected, found)

    async def _expected(self, task: Task, checks: list[Check]) -> list[Outcome]:
        key = (task["ground_truth"], *task["test_cases"].values())
        async with self._running[key]:
            if key not in self._references:
                limits = replace(self.sandbox.limits, seconds=self.sandbox.limits.seconds * _SLOWER_REFERENCE)
                expected = self._references[key] = await self._run(unfenced(key[0]), checks, limits)
                if (best := _verdict(task, expected, expected)).cause:
                    self.progress.note(
                        f"No code can score over {best.pass_rate:g} on the task of row {task['row']}: {best.cause}."
                    )
        return self._references[key]

    async def _run(self, source: str, checks: list[Check], limits: Limits) -> list[Outcome]:
        outcomes = await self.sandbox.evaluate(source, [check.expression for check in checks], limits)
        return [check.finish(outcome) for check, outcome in zip(checks, outcomes)]


def _verdict(task: Task, expected: list[Outcome], found: list[Outcome]) -> Verdict:
    return Verdict(dict(zip(task["test_cases"], map(_fault, expected, found))))


def _fault(expected: Outcome, found: Outcome) -> str | None:
    if expected.error is not None:
        return f"the reference fails ({expected.error[:200]})"
    if expected.value is None:
        return "the reference returns None"
    if not equal(expected.value, expected.value):
        return "the reference's value does not equal itself, as with NaN or an array"
    if found.error is not None:
        return f"the code fails ({found.error[:200]})"
    return None if equal(expected.value, found.value) else "the value differs from the reference's"
