"""Compares and groups sequences."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import TypeVar


def common_prefix(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns the length of the prefix that two sequences of one type share."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


Item = TypeVar("Item")
Key = TypeVar("Key")


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Groups items in order of first appearance. A key that never appeared has an empty list."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def combinations_of(choices: Mapping[str, Sequence[Item]]) -> list[dict[str, Item]]:
    """Returns every way to take one value for each name."""
    return [dict(zip(choices, values)) for values in product(*choices.values())]
