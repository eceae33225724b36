"""Scores a submission. It and the reference run in separate sandboxes, and supply plain values to compare."""

import ast
import asyncio
import pickle
import re
import textwrap
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from abbel_cli import Progress, Sandbox, Task
from abbel_cli.sandbox import Limits, Outcome

_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_PREDICATES = ("all", "any", "isinstance", "isclose", "allclose", "array_equal")
_RECORDER = "lambda *a, _f={name}, **k: (_v := _f(*a, **k), _log.append(__import__('copy').deepcopy(_v)))[0]"


def equal(first: Any, second: Any) -> bool:
    """Compares by Python's own equality. A comparison that raises, as one of arrays does, is a failure."""
    try:
        return bool(first == second)
    except (ValueError, TypeError, ArithmeticError, RecursionError):
        return False


@dataclass(frozen=True)
class Check:
    """In `f(2) == 4`, only `f(2)` enters the sandbox: the code must not see the 4, or decide the `==`.

    A test that computes with a result, such as `abs(f(2) - 3) < 1e-6`, is evaluated twice: beside the code, where
    each result of `f` is recorded, and then away from it, on those results as plain values.
    """

    expression: str
    compares: bool = False
    """Whether the expression is a tuple of the operands that are not in `constants`."""
    constants: tuple[Any, ...] = ()
    functions: tuple[str, ...] = ()
    """Those whose results are recorded; none if the test only calls them."""
    is_claim: bool = False
    """Whether it states something that right code makes true, unlike a bare call, which may return False."""

    @classmethod
    def of(cls, test: str, reference: str) -> "Check":
        try:
            tree = ast.parse(test.strip(), mode="eval").body
            defined = {node.name for node in ast.parse(reference).body if isinstance(node, ast.FunctionDef)}
        except _UNPARSABLE:
            return cls(test.strip())
        check, computed = cls(test.strip()), [tree]
        if isinstance(tree, ast.Compare) and [type(operator) for operator in tree.ops] == [ast.Eq]:
            constants, computed = [], []
            for side in (tree.left, tree.comparators[0]):
                try:
                    constants.append(ast.literal_eval(side))
                except _UNPARSABLE:
                    computed.append(side)
            check = cls(ast.unparse(ast.Tuple(computed)), True, tuple(constants))
        if not all(_called(part) in defined for part in computed):
            check = replace(check, functions=tuple(sorted(defined & set(map(_called, ast.walk(tree))))))
        is_claim = isinstance(tree, ast.Compare | ast.BoolOp | ast.UnaryOp) or _called(tree) in {*_PREDICATES} - defined
        return replace(check, is_claim=is_claim)

    @property
    def recording(self) -> str:
        """The expression for the code's sandbox. With `functions`, it gives the value and their results."""
        if not self.functions:
            return self.expression
        recorders = ", ".join(_RECORDER.format(name=name) for name in self.functions)
        return f"(lambda _log: ({self._as_function}({recorders}), _log))([])"

    def replay(self, recorded: Outcome) -> str | None:
        """Returns the expression that repeats the test on the recorded results, if there is anything to repeat."""
        if not self.functions or recorded.error is not None:
            return None
        results = b""
        with suppress(TypeError, LookupError, RecursionError):
            results = pickle.dumps(recorded.value[1])  # Pickles only ever go into a sandbox.
        players = ", ".join(["lambda *a, **k: next(_log)"] * len(self.functions))
        return f"(lambda _log: {self._as_function}({players}))(iter(__import__('pickle').loads({results!r})))"

    @property
    def _as_function(self) -> str:
        return f"(lambda {', '.join(self.functions)}: ({self.expression}\n))"

    def finish(self, outcome: Outcome) -> Outcome:
        """Returns the outcome of the whole test, without what was printed."""
        if outcome.error is not None or not self.compares:
            return replace(outcome, output="")
        if not (isinstance(outcome.value, tuple) and len(outcome.value) + len(self.constants) == 2):
            return Outcome(error="its result could not be read")
        return Outcome(equal(*outcome.value, *self.constants))


def confirmed(recorded: Outcome, replayed: Outcome) -> Outcome:
    """Returns the test's outcome if plain values give the same one as the code's own objects did."""
    if replayed.error is None and not (isinstance(recorded.value, tuple) and equal(recorded.value[0], replayed.value)):
        return Outcome(error="its result is another as a plain value")
    return replayed


def _called(node: ast.AST) -> str | None:
    """Returns the name of the function that a call calls."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


_SLOWER_REFERENCE = 10
_FENCED = re.compile(r"^[ \t]*```+ ?(\w*)[ \t\r]*\n(.*?)(?:```+[ \t\r]*$|\Z)", re.DOTALL | re.MULTILINE)


def unfenced(submission: str) -> str:
    """Returns the first block that is marked as Python, else the first block, else all of it."""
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
