"""Rebuilding a value from what the sandbox sent. Only these plain types are ever built; nothing is unpickled."""

import builtins
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID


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


def _mapping(container: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda pairs: container((decode(key), decode(value)) for key, value in pairs)


def _from_integers(kind: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda parts: kind(*(int(digits, 16) for _, digits in parts))


DECODERS: dict[str, Callable[[Any], Any]] = {
    "NoneType": lambda nothing: None,
    "bool": bool,
    "int": lambda digits: int(digits, 16),
    "float": float.fromhex,
    "complex": lambda parts: complex(*parts),
    "str": str,
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "range": _from_integers(range),
    "type": _class,
    "list": _holding(list),
    "tuple": _holding(tuple),
    "frozenset": _holding(frozenset),
    **dict.fromkeys(("set", "dict_keys", "dict_items"), _holding(set)),
    "collections.deque": _holding(deque),
    "dict": _mapping(dict),
    "collections.OrderedDict": _mapping(OrderedDict),
    "datetime.datetime": datetime.fromisoformat,
    "datetime.date": date.fromisoformat,
    "datetime.time": time.fromisoformat,
    "datetime.timedelta": lambda parts: timedelta(*parts),
    "fractions.Fraction": _from_integers(Fraction),
    "decimal.Decimal": Decimal,
    "uuid.UUID": UUID,
    "numpy.generic": lambda content: decode(content),
    "numpy.ndarray": _array,
}


def decode(encoded: Any) -> Any:
    """The inverse of the worker's `encode`. Anything else may raise any exception."""
    name, content = encoded
    return DECODERS[name](content)
