"""One hidden test, taken apart so that submitted code supplies plain values and decides nothing."""

import ast
import pickle
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from abbel_cli.sandbox import Outcome

_UNPARSABLE = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_PREDICATES = ("all", "any", "isinstance", "isclose", "allclose", "array_equal")
_RECORDER = "lambda *a, _f={name}, **k: (_v := _f(*a, **k), _log.append(__import__('copy').deepcopy(_v)))[0]"


def equal(first: Any, second: Any) -> bool:
    """Python's own equality. A comparison that raises, as one of arrays does, is a failure."""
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
