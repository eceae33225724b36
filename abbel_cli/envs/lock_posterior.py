"""The combination lock's exact posterior, without listing codes, so that any length works."""

import random
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Literal, TypeVar

from abbel_cli.envs.posterior import Candidates, Posterior, position_names

Mark = Literal["correct", "elsewhere", "absent"]
REQUIRED = "has"
Left = TypeVar("Left")
Right = TypeVar("Right")


def feedback(guess: str, secret: str) -> list[Mark]:
    return ["correct" if g == s else "elsewhere" if g in secret else "absent" for g, s in zip(guess, secret)]


class LockPosterior(Posterior):
    """The codes of distinct characters that take each from its slot, and hold every required character.

    Feedback can say nothing else, so this is exact. Slots keep only characters that some such code has there.
    """

    def __init__(self, vocab: str, slots: Sequence[str], required: str = "") -> None:
        self.vocab, self.slots = vocab, _tighten(tuple(slots), required)
        self.required = "".join(c for c in vocab if c in required and c not in self.slots)
        super().__init__(dict(zip(position_names(len(slots)), self.slots)), vocab)

    def after(self, guess: str, marks: Sequence[Mark]) -> "LockPosterior":
        absent = {c for c, mark in zip(guess, marks) if mark == "absent"}
        slots = [
            guessed if mark == "correct" else "".join(c for c in slot if c != guessed and c not in absent)
            for slot, guessed, mark in zip(self.slots, guess, marks)
        ]
        return LockPosterior(self.vocab, slots, self.required + "".join(c for c in guess if c not in absent))

    def sample(self, rng: random.Random) -> str:
        """A code that fits all the feedback."""
        slots = self.slots
        for position in rng.sample(range(len(slots)), len(slots)):
            slots = _tighten(_fix(slots, position, rng.choice(slots[position])), self.required)
        return "".join(slots)

    def lines(self) -> Candidates:
        return {**self.candidates, REQUIRED: self.required}

    @property
    def text(self) -> str:
        return super().text.removesuffix(f"\n{REQUIRED}:")

    def matches(self, believed: Candidates) -> bool:
        slots = tuple("".join(c for c in self.vocab if c in believed[name]) for name in self.candidates)
        return _tighten(slots, "".join(believed.get(REQUIRED, ""))) == self.slots


@lru_cache(maxsize=2**14)
def _tighten(slots: tuple[str, ...], required: str) -> tuple[str, ...]:
    # Characters that are allowed in the same slots, and equally required, are interchangeable: try one of each kind.
    kinds = {c: (c in required, *(c in slot for slot in slots)) for c in set("".join(slots))}
    examples = {kind: c for c, kind in kinds.items()}
    tight = []
    for position, slot in enumerate(slots):
        fits = {kind for kind, c in examples.items() if c in slot and _solvable(_fix(slots, position, c), required)}
        tight.append("".join(c for c in slot if kinds[c] in fits))
    return tuple(tight)


def _fix(slots: tuple[str, ...], position: int, character: str) -> tuple[str, ...]:
    return tuple(character if n == position else slot.replace(character, "") for n, slot in enumerate(slots))


def _solvable(slots: tuple[str, ...], required: str) -> bool:
    """If one matching fills every slot and another places every required character, some matching does both."""
    places = {c: [n for n, slot in enumerate(slots) if c in slot] for c in required}
    return _all_matched(dict(enumerate(slots))) and _all_matched(places)


def _all_matched(options: Mapping[Left, Collection[Right]]) -> bool:
    holder: dict[Right, Left] = {}

    def place(left: Left, tried: set[Right]) -> bool:
        for right in sorted(options[left], key=holder.__contains__):
            if right not in tried:
                tried.add(right)
                if right not in holder or place(holder[right], tried):
                    holder[right] = left
                    return True
        return False

    return all(place(left, set()) for left in options)
