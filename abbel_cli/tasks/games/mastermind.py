"""Mastermind: find four digits from counts of matches. A set of codes is an integer with one bit for each."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import pairwise
from pathlib import Path
from string import digits as DIGITS

from abbel_cli import Action, Game, Observation, Posterior, Task, position_names
from abbel_cli.envs.posterior import Candidates
from abbel_cli.tasks.games.base import PaprikaEnvironment, PaprikaGame, optional_data
from abbel_cli.tasks.games.data import GameFile, GamePrompts, Instance

LENGTH = 4
CODES = 10**LENGTH
_ALL = 2**CODES - 1


def code(number: int) -> str:
    return f"{number:0{LENGTH}}"


def feedback(guess: str, secret: str) -> tuple[int, int]:
    """Returns the exact matches, and the partial ones."""
    exact = sum(g == s for g, s in zip(guess, secret))
    return exact, (Counter(guess) & Counter(secret)).total() - exact


def _with_digit(place: int, digit: str) -> int:
    run = 10 ** (LENGTH - 1 - place)
    return int("".join("01"[other == digit] * run for other in reversed(DIGITS)) * 10**place, 2)


_AT = [{digit: _with_digit(place, digit) for digit in DIGITS} for place in range(LENGTH)]


def _in_at_least(sets: Iterable[int]) -> list[int]:
    """Returns a list whose item n holds the codes that are in n or more of the sets."""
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
        """Accepts a belief that leaves clues out, as one that a parser read does, but none that gets one wrong."""
        stated = {name: "".join(believed[name]) for name in self._clues if name in believed}
        return super().matches(believed) and stated.items() <= self._clues.items()


_TESTED = 500

INSTRUCTIONS = """\
You are playing Mastermind. The secret code is four digits from 0 to 9; digits may repeat, and the first may be 0.
Each move is a guess of four digits. You are then told two counts, and no positions:
- exact matches: digits of your guess that the code has in the same position;
- partial matches: further digits of your guess that the code has in another position.
Each digit of the code is matched at most once. You win by guessing the code."""


class Mastermind(PaprikaEnvironment):
    """Guess four digits from counts of exact and partial matches."""

    class Settings(PaprikaEnvironment.Settings):
        data: Path | None = optional_data("mastermind")

    def built_in(self) -> GameFile:
        codes = [Instance(env=code(n), agent="secret code") for n in random.Random(0).sample(range(CODES), CODES)]
        splits = {"train": codes[_TESTED:], "eval": codes[:_TESTED], "LMRL-Gym": []}
        return GameFile(GamePrompts(agent=INSTRUCTIONS, max_turns=12), splits)

    def start(self, task: Task, rng: random.Random) -> Game:
        return MastermindGame(self.prompts, task)


class MastermindGame(PaprikaGame):
    action_format = "Put your guess, four digits, inside <answer></answer>."
    known = MastermindPosterior()

    async def play(self, move: str) -> Observation:
        guess = "".join(move.split())
        if len(guess) != LENGTH:
            return Observation(f"Invalid guess: it has {len(guess)} characters, and must have {LENGTH}.", valid=False)
        if not re.fullmatch("[0-9]+", guess):
            return Observation("Invalid guess: it may hold only the digits 0 to 9.", valid=False)
        exact, partial = feedback(guess, self.secret)
        self.known, self.won = self.known.after(guess, exact, partial), await self.wins(guess)
        said = f"Your guess {' '.join(guess)} has {exact} exact and {partial} partial matches."
        return Observation("Goal reached" if self.won else said, done=self.won)

    async def wins(self, move: str) -> bool:
        return "".join(move.split()) == self.secret

    def posterior(self) -> MastermindPosterior:
        return self.known

    def teacher_action(self, rng: random.Random) -> Action:
        return Action("answer", rng.choice(self.known.codes()))
