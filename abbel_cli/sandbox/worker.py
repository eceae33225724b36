"""The program inside the sandbox. It answers each JSON line of its input with one of its own.

Once it has run foreign code, nothing that it says is trusted: it knows no expected value, and every limit is kept
by the kernel or from outside. It starts once for each submission, so it imports little.
"""

import builtins
import json
import os
import resource
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def _each(items: Any) -> list[Any]:
    return [encode(item) for item in items]


def _pairs(mapping: Any) -> list[Any]:
    return [_each(pair) for pair in mapping.items()]


# By the name of the class or of a base class. values.py reads each of these.
ENCODERS: dict[str, Callable[[Any], Any]] = {
    "NoneType": lambda value: None,
    "bool": bool,
    "int": hex,
    "float": float.hex,
    "complex": lambda value: [value.real, value.imag],
    "str": str.__str__,
    "bytes": bytes.hex,
    "bytearray": bytearray.hex,
    "range": lambda value: _each((value.start, value.stop, value.step)),
    "type": lambda value: [value.__module__, value.__qualname__],
    **dict.fromkeys(("list", "tuple", "set", "frozenset", "dict_keys", "dict_items", "collections.deque"), _each),
    **dict.fromkeys(("dict", "collections.OrderedDict"), _pairs),
    **dict.fromkeys(("datetime.datetime", "datetime.date", "datetime.time"), lambda value: value.isoformat()),
    "datetime.timedelta": lambda value: [value.days, value.seconds, value.microseconds],
    "fractions.Fraction": lambda value: _each((value.numerator, value.denominator)),
    **dict.fromkeys(("decimal.Decimal", "uuid.UUID"), str),
    "numpy.generic": lambda value: encode(value.item()),
    "numpy.ndarray": lambda value: encode(value.tolist()),
}


def encode(value: Any) -> list[Any]:
    """Returns the value's plain content. A subclass loses its methods, so that its own equality stays behind."""
    for kind in type(value).__mro__:
        name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
        if name in ENCODERS:
            return [name, ENCODERS[name](value)]
    raise TypeError(f"a {type(value).__name__} object cannot leave the sandbox; return plain data")


def preload(imports: list[str]) -> None:
    for statement in imports:
        try:
            exec(statement, {})
        except Exception:
            continue  # The code's own import will say why.


def evaluate(source: str, expression: str | None) -> Any:
    """Evaluates an expression. Without one, the source is a script, which shows its last value as a notebook does."""
    module = ModuleType("__main__" if expression is None else "solution")
    sys.modules[module.__name__] = module
    if expression is None:
        return _script(source, vars(module))
    for name in ("random", "numpy.random"):
        if name in sys.modules:
            sys.modules[name].seed(0)
    exec(compile(source, "<code>", "exec"), vars(module))
    return eval(expression, vars(module))


def _script(source: str, names: dict[str, Any]) -> None:
    import ast

    body = ast.parse(source, "<code>").body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    try:
        exec(compile(ast.Module(body, []), "<code>", "exec"), names)
        exec(compile(ast.Interactive(last), "<code>", "single"), names)
    except SystemExit as stop:
        if stop.code:
            raise


def main(memory: str, cpu_seconds: str, open_files: str, *packages: str) -> None:
    limits = {"AS": memory, "CPU": cpu_seconds, "NOFILE": open_files, "CORE": "0"}
    for name, limit in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (int(limit), int(limit)))
    sys.path += packages
    vars(builtins).update(exit=sys.exit, quit=sys.exit)
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # What the code prints is never taken for an answer.
    for line in requests:
        request = json.loads(line)
        try:
            answer = json.dumps(encode((preload if "imports" in request else evaluate)(**request)))
        except BaseException as error:
            answer = json.dumps(f"{type(error).__name__}: {error}".removesuffix(": "))
        answers.write(answer + "\n")
        answers.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
