"""Comparing sequences of token ids."""

from bisect import bisect_left
from collections.abc import Sequence


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the prefix that two lists, or two tuples, share."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])
