"""Scoring a submission. It and the reference run in separate sandboxes, and their values are compared out here."""

import asyncio
import re
import textwrap
from collections import defaultdict
from dataclasses import dataclass, replace

from abbel_cli import Progress, Sandbox, Task
from abbel_cli.envs.colbench.checks import Check, confirmed, equal
from abbel_cli.sandbox import Limits, Outcome

_SLOWER_REFERENCE = 10
_FENCED = re.compile(r"^[ \t]*```+ ?(\w*)[ \t\r]*\n(.*?)(?:```+[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)


def unfenced(submission: str) -> str:
    """The first block that is marked as Python, else the first block, else all of it."""
    blocks = _FENCED.findall(submission)
    code = [block for language, block in blocks if language.lower() in ("python", "python3", "py")]
    return textwrap.dedent(next(iter(code or [block for _, block in blocks]), submission))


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
        self._references: dict[tuple[str, ...], tuple[list[Check], list[Outcome]]] = {}
        self._reference_limits = Limits(seconds=seconds * _SLOWER_REFERENCE)
        self._running: dict[tuple[str, ...], asyncio.Lock] = defaultdict(asyncio.Lock)

    async def score(self, task: Task, submission: str) -> Verdict:
        checks, expected = await self._expected(task)
        found = await self._run(task, unfenced(submission), checks, self.sandbox.limits)
        return _verdict(task, checks, expected, found)

    async def _expected(self, task: Task) -> tuple[list[Check], list[Outcome]]:
        """Returns the task's checks, and the reference's outcome of each."""
        key, reference = (task["ground_truth"], *task["test_cases"].values()), unfenced(task["ground_truth"])
        async with self._running[key]:
            if key not in self._references:
                checks = [Check.of(test, reference) for test in task["test_cases"].values()]
                expected = await self._run(task, reference, checks, self._reference_limits)
                if any(check.functions and one.error for check, one in zip(checks, expected)):
                    # Such a test is about an object, or about a change to an argument, and cannot be replayed.
                    checks = [replace(c, functions=()) if one.error else c for c, one in zip(checks, expected)]
                    expected = await self._run(task, reference, checks, self._reference_limits)
                self._references[key] = checks, expected
                if (best := _verdict(task, checks, expected, expected)).cause:
                    self.progress.note(
                        f"No code can score over {best.pass_rate:g} on the task of row {task['row']}: {best.cause}."
                    )
        return self._references[key]

    async def _run(self, task: Task, source: str, checks: list[Check], limits: Limits) -> list[Outcome]:
        outcomes = await self.sandbox.evaluate(source, [check.recording for check in checks], limits)
        replays = {n: replay for n, check in enumerate(checks) if (replay := check.replay(outcomes[n]))}
        if replays:
            reference = unfenced(task["ground_truth"])
            again = await self.sandbox.evaluate(reference, list(replays.values()), self._reference_limits)
            for number, replayed in zip(replays, again):
                outcomes[number] = confirmed(outcomes[number], replayed)
        return [check.finish(outcome) for check, outcome in zip(checks, outcomes)]


def _verdict(task: Task, checks: list[Check], expected: list[Outcome], found: list[Outcome]) -> Verdict:
    return Verdict(dict(zip(task["test_cases"], map(_fault, checks, expected, found))))


def _fault(check: Check, expected: Outcome, found: Outcome) -> str | None:
    if expected.error is not None:
        return f"the reference fails ({expected.error[:200]})"
    if expected.value is None:
        return "the reference returns None"
    if check.is_claim and expected.value is False:
        return "the reference itself fails the comparison"
    if not equal(expected.value, expected.value):
        return "the reference's value does not equal itself, as with NaN or an array"
    if found.error is not None:
        return f"the code fails ({found.error[:200]})"
    return None if equal(expected.value, found.value) else "the value differs from the reference's"
