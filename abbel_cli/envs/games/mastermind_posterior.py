"""Mastermind's feedback, and the codes that it leaves. A set of codes is an integer with one bit for each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from string import digits as DIGITS

from abbel_cli import Posterior, position_names
from abbel_cli.envs.posterior import Candidates

LENGTH = 4
CODES = 10**LENGTH
_ALL = 2**CODES - 1


def code(number: int) -> str:
    return f"{number:0{LENGTH}}"


def feedback(guess: str, secret: str) -> tuple[int, int]:
    """The exact matches, and the partial ones."""
    exact = sum(g == s for g, s in zip(guess, secret))
    return exact, (Counter(guess) & Counter(secret)).total() - exact


def _with_digit(place: int, digit: str) -> int:
    run = 10 ** (LENGTH - 1 - place)
    return int("".join("01"[other == digit] * run for other in reversed(DIGITS)) * 10**place, 2)


_AT = [{digit: _with_digit(place, digit) for digit in DIGITS} for place in range(LENGTH)]


def _in_at_least(sets: Iterable[int]) -> list[int]:
    """Item n holds the codes that are in n or more of the sets."""
    counts = [_ALL] + [0] * (LENGTH + 1)
    for one in sets:
        counts = [_ALL, *(held | (fewer & one) for fewer, held in pairwise(counts))]
    return counts


_COPIES = {digit: _in_at_least(place[digit] for place in _AT) for digit in DIGITS}


def _giving(guess: str, exact: int, partial: int) -> int:
    placed = _in_at_least(place[digit] for place, digit in zip(_AT, guess))
    shared = _in_at_least(_COPIES[digit][guess[: n + 1].count(digit)] for n, digit in enumerate(guess))
    return placed[exact] & ~placed[exact + 1] & shared[exact + partial] & ~shared[exact + partial + 1]


class MastermindPosterior(Posterior):
    """The digits left in each slot say little in this game, so the notation adds each clue that ruled a code out."""

    def __init__(self, left: int = _ALL, clues: Mapping[str, str] = {}) -> None:
        self._left, self._clues = left, clues
        slots = ["".join(digit for digit in DIGITS if left & place[digit]) for place in _AT]
        super().__init__(dict(zip(position_names(LENGTH), slots)), DIGITS)

    def after(self, guess: str, exact: int, partial: int) -> "MastermindPosterior":
        left = self._left & _giving(guess, exact, partial)
        clue = {f"{guess} exact": str(exact), f"{guess} partial": str(partial)}
        return self if left == self._left else MastermindPosterior(left, {**self._clues, **clue})

    def codes(self) -> list[str]:
        return [code(number) for number, bit in enumerate(reversed(f"{self._left:b}")) if bit == "1"]

    def lines(self) -> Candidates:
        return {**self.candidates, **self._clues}

    def matches(self, believed: Candidates) -> bool:
        """A belief may leave clues out, as one that a parser read does, but may not get one wrong."""
        stated = {name: "".join(believed[name]) for name in self._clues if name in believed}
        return super().matches(believed) and stated.items() <= self._clues.items()
