"""Wordle's feedback, and exactly what it implies about any five letters. No dictionary is assumed."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from string import ascii_lowercase as LETTERS
from typing import Literal

from abbel_cli import Posterior, position_names
from abbel_cli.envs.posterior import Candidates

LENGTH = 5
REQUIRED, CAPPED = "has", "no more"
Rule = Literal["counted", "membership"]
Mark = Literal["correct", "elsewhere", "absent", "surplus"]


def feedback(guess: str, secret: str, rule: Rule) -> list[Mark]:
    """`surplus` is the real game's grey, on a letter that has a colour at another place in the guess."""
    unmatched = Counter(s for g, s in zip(guess, secret) if g != s)
    marks: list[Mark] = []
    for g, s in zip(guess, secret):
        if g == s or g not in secret:
            marks.append("correct" if g == s else "absent")
        else:
            marks.append("elsewhere" if rule == "membership" or unmatched[g] > 0 else "surplus")
            unmatched[g] -= 1
    return marks


class WordlePosterior(Posterior):
    """The strings that take each letter from its slot, hold the `required` letters, and no further `capped` one.

    Feedback can say nothing else. Slots keep only letters that some such string has there.
    """

    def __init__(
        self, rule: Rule, slots: Sequence[str] = (LETTERS,) * LENGTH, required: str = "", capped: str = ""
    ) -> None:
        self.rule: Rule = rule
        self.slots, self.required, self.capped = _tighten(slots, required, capped), required, capped
        super().__init__(dict(zip(position_names(LENGTH), self.slots)), LETTERS)

    def after(self, guess: str, marks: Sequence[Mark]) -> "WordlePosterior":
        marked = list(zip(guess, marks))
        absent = {c for c, mark in marked if mark == "absent"}
        slots = [
            guessed if mark == "correct" else "".join(c for c in slot if c != guessed and c not in absent)
            for slot, (guessed, mark) in zip(self.slots, marked)
        ]
        present = [c for c, mark in marked if mark in ("correct", "elsewhere")]
        required = Counter(self.required) | Counter(present if self.rule == "counted" else set(present))
        capped = {*self.capped, *(c for c, mark in marked if mark == "surplus")}
        return WordlePosterior(self.rule, slots, "".join(sorted(required.elements())), "".join(sorted(capped)))

    def allows(self, word: str) -> bool:
        return (
            all(c in slot for c, slot in zip(word, self.slots))
            and all(word.count(c) >= self.required.count(c) for c in self.required)
            and all(word.count(c) == self.required.count(c) for c in self.capped)
        )

    def lines(self) -> Candidates:
        return {**self.candidates, REQUIRED: self.required, CAPPED: self.capped}

    @property
    def text(self) -> str:
        return "\n".join(line for line in super().text.splitlines() if not line.endswith(":"))

    def matches(self, believed: Candidates) -> bool:
        slots = ["".join(c for c in LETTERS if c in believed[name]) for name in self.candidates]
        required, capped = ("".join(believed.get(name, "")) for name in (REQUIRED, CAPPED))
        return _tighten(slots, required, capped) == self.slots


def _tighten(slots: Sequence[str], required: str, capped: str) -> list[str]:
    """Try every way to place the required letters. Each other place may then hold any letter that is not capped."""
    free = [set(slot) - set(capped) for slot in slots]
    possible: list[set[str]] = [set() for _ in slots]
    for places in permutations(range(len(slots)), len(required)):
        if all(c in slots[place] for c, place in zip(required, places)):
            placed = dict(zip(places, required))
            options = [{placed[place]} if place in placed else letters for place, letters in enumerate(free)]
            if all(options):
                for letters, more in zip(possible, options):
                    letters |= more
    return ["".join(sorted(letters)) for letters in possible]
