"""Wordle: find a five-letter word from feedback on each letter. Its posterior assumes no dictionary."""

import random
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from itertools import permutations
from pathlib import Path
from string import ascii_lowercase as LETTERS
from typing import Literal

from pydantic import Field

from abbel_cli import Action, Game, Observation, Posterior, Task, position_names
from abbel_cli.envs.posterior import Candidates
from abbel_cli.tasks.games.base import PaprikaEnvironment, PaprikaGame, optional_data
from abbel_cli.tasks.games.data import GameFile, GamePrompts, Instance
from abbel_cli.util.hashing import is_held_out

LENGTH = 5
REQUIRED, CAPPED = "has", "no more"
Rule = Literal["counted", "membership"]
Mark = Literal["correct", "elsewhere", "absent", "surplus"]


def feedback(guess: str, secret: str, rule: Rule) -> list[Mark]:
    """Marks each letter. `surplus` is the real game's grey, on a letter that has a colour elsewhere in the guess."""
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
    """Tries every way to place the required letters. Each other place may then hold any letter that is not capped."""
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


INSTRUCTIONS = """\
You are playing Wordle. The secret is an English word of five letters, and a letter may occur in it more than once.
Each move is a guess of five letters. You are then told, for each of its letters, whether it is correct, belongs \
elsewhere in the word, or is absent. You win by guessing the word."""

_SAID = {
    "correct": "is correct here",
    "elsewhere": "is in the word, but not here",
    "absent": "is not in the word",
    "surplus": "is not here, and the word has no further copy of it",
}


class Wordle(PaprikaEnvironment):
    """Guess a five-letter word from feedback on each letter."""

    class Settings(PaprikaEnvironment.Settings):
        data: Path | None = optional_data("wordle")
        letter_rule: Rule = Field(
            "counted", description="Whether repeated letters are counted, as in the real game, or not, as in the paper."
        )

    settings: Settings

    def built_in(self) -> GameFile:
        splits: dict[str, list[Instance]] = {"train": [], "eval": [], "LMRL-Gym": []}
        for word in files(__package__).joinpath("words.txt").read_text(encoding="utf-8").split():
            splits["eval" if is_held_out(word, 4) else "train"].append(Instance(env=word, agent="word"))
        return GameFile(GamePrompts(agent=INSTRUCTIONS, max_turns=6), splits)

    @cached_property
    def _lexicons(self) -> list[list[str]]:
        """The teacher's words. While it can, it keeps to those of training, so that a warm start shows no others."""
        everything = [instance.env for instances in self.content.splits.values() for instance in instances]
        return [[task["secret"] for task in self.tasks("train")], everything]

    def start(self, task: Task, rng: random.Random) -> Game:
        return WordleGame(self.prompts, task, self.settings.letter_rule, self._lexicons)


class WordleGame(PaprikaGame):
    action_format = "Put your guess, one word of five letters, inside <answer></answer>."

    def __init__(self, prompts: GamePrompts, task: Task, rule: Rule, lexicons: Sequence[Sequence[str]]) -> None:
        super().__init__(prompts, task)
        self.lexicons, self.known = lexicons, WordlePosterior(rule)

    async def play(self, move: str) -> Observation:
        if len(move) != LENGTH:
            return Observation(f"Invalid guess: it has {len(move)} characters, and must have {LENGTH}.", valid=False)
        marks = feedback(move, self.secret, self.known.rule)
        self.known, self.won = self.known.after(move, marks), await self.wins(move)
        lines = (f"Letter {place}, {c}, {_SAID[mark]}." for place, (c, mark) in enumerate(zip(move, marks), 1))
        return Observation("Goal reached" if self.won else "\n".join(lines), done=self.won)

    async def wins(self, move: str) -> bool:
        return move == self.secret

    def posterior(self) -> WordlePosterior:
        return self.known

    def teacher_action(self, rng: random.Random) -> Action:
        fitting = ([word for word in words if self.known.allows(word)] for words in self.lexicons)
        return Action("answer", rng.choice(next(filter(None, fitting))))
