"""Rebuilding a value from what the sandbox sent. Only these plain types are ever built; nothing is unpickled."""

import builtins
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

# Past these, a small message could keep this process computing for minutes.
_MOST_COLLISIONS = 256
_MOST_DIGITS = 4096


@dataclass(frozen=True)
class ClassName:
    """Stands for a class that is not built in."""

    module: str
    name: str


def _class(names: list[str]) -> type | ClassName:
    module, name = map(str, names)
    found = vars(builtins).get(name) if module == "builtins" else None
    return found if isinstance(found, type) else ClassName(module, name)


def _array(content: Any) -> Any:
    import numpy

    return numpy.array(decode(content), dtype=object)


def _holding(container: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: container(map(decode, items))


def _keys(items: Any) -> list[Any]:
    keys = [decode(item) for item in items]
    if max(Counter(map(hash, keys)).values(), default=0) > _MOST_COLLISIONS:
        raise ValueError("too many keys share a hash")
    return keys


def _mapping(container: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda pairs: container(zip(_keys(key for key, _ in pairs), (decode(value) for _, value in pairs)))


def _integers(parts: Any) -> list[int]:
    if any(len(digits) > _MOST_DIGITS for _, digits in parts):
        raise ValueError("a number is too long")
    return [int(digits, 16) for _, digits in parts]


DECODERS: dict[str, Callable[[Any], Any]] = {
    "NoneType": lambda nothing: None,
    "bool": bool,
    "int": lambda digits: int(digits, 16),
    "float": float.fromhex,
    "complex": lambda parts: complex(*parts),
    "str": str,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "range": lambda parts: range(*_integers(parts)),
    "type": _class,
    "list": _holding(list),
    "tuple": _holding(tuple),
    "frozenset": lambda items: frozenset(_keys(items)),
    **dict.fromkeys(("set", "dict_keys", "dict_items"), lambda items: set(_keys(items))),
    "collections.deque": _holding(deque),
    "dict": _mapping(dict),
    "collections.OrderedDict": _mapping(OrderedDict),
    "datetime.datetime": datetime.fromisoformat,
    "datetime.date": date.fromisoformat,
    "datetime.time": time.fromisoformat,
    "datetime.timedelta": lambda parts: timedelta(*parts),
    "fractions.Fraction": lambda parts: Fraction(*_integers(parts)),
    "decimal.Decimal": Decimal,
    "uuid.UUID": UUID,
    "numpy.generic": lambda content: decode(content),
    "numpy.ndarray": _array,
}


def decode(encoded: Any) -> Any:
    """Inverts the worker's `encode`. Anything else may raise any exception."""
    name, content = encoded
    return DECODERS[name](content)
