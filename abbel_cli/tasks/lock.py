"""The combination lock: find a code of distinct characters from per-position feedback."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, field_validator, model_validator

from abbel_cli import Action, Environment, Episode, Game, Observation, Score, Split, Task, derive_seed, position_names
from abbel_cli.core.settings import PAPER_SETTINGS
from abbel_cli.envs.posterior import Candidates, Posterior

MAX_LISTED_SECRETS = 10_000

INSTRUCTIONS = """\
You are opening a combination lock. Its secret code is {length} different characters, each one of: {vocab}.
A guess is also {length} different characters from that list, in order. After each guess you are told one of three \
things about each of its characters:
- correct: the code has this character in this position;
- elsewhere: the code has this character, but in another position;
- absent: the code does not have this character.
You have {max_attempts} attempts. Open the lock in as few as you can."""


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
        """Returns a code that fits all the feedback."""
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
    """Returns whether a code fits. If one matching fills each slot and another places each character, one does both."""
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


class ComboLock(Environment):
    """Guess a code of distinct characters from per-position feedback."""

    class Settings(Environment.Settings):
        vocab: str = Field("0123456789", max_length=256, description="The characters that a code is made of.")
        length: int = Field(3, ge=1, description="Characters in a code.")
        max_attempts: int = Field(12, ge=1, description="Valid guesses in an episode.")

        @field_validator("vocab")
        @classmethod
        def _distinct_and_visible(cls, vocab: str) -> str:
            if repeated := [c for c, times in Counter(vocab).items() if times > 1]:
                raise ValueError(f"it repeats the character {repeated[0]!r}; list each character once")
            if any(c.isspace() or not c.isprintable() for c in vocab):
                raise ValueError("it holds a space or an invisible character; list the characters with nothing between")
            return vocab

        @model_validator(mode="after")
        def _long_enough(self) -> Self:
            if self.length > len(self.vocab):
                raise ValueError(f"a code of {self.length} distinct characters needs a longer --vocab")
            return self

    settings: Settings
    defaults = PAPER_SETTINGS

    @classmethod
    def test_defaults(cls, settings: Settings) -> Mapping[str, Any]:
        """Tests the paper's lock on unseen characters, and any other lock as it is."""
        return {"vocab": "qawsedrftgyhujik", "max_attempts": 16} if settings == cls.Settings() else {}

    @property
    def size(self) -> int:
        return math.perm(len(self.settings.vocab), self.settings.length)

    @cached_property
    def _secrets(self) -> list[Task]:
        return [{"secret": "".join(code)} for code in itertools.permutations(self.settings.vocab, self.settings.length)]

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._secrets

    def draw(self, split: Split, index: int, seed: int) -> Task:
        if self.size <= MAX_LISTED_SECRETS:
            return super().draw(split, index, seed)
        rng = random.Random(derive_seed(seed, split, index, "secret"))
        return {"secret": "".join(rng.sample(self.settings.vocab, self.settings.length))}

    def start(self, task: Task, rng: random.Random) -> Game:
        return Lock(self.settings, task["secret"])

    def baselines(self) -> Mapping[str, float]:
        """Returns the success of guessing distinct codes at random, with no regard for feedback."""
        return {"random_success": min(1.0, self.settings.max_attempts / self.size)}


class Lock(Game):
    def __init__(self, settings: ComboLock.Settings, secret: str) -> None:
        self.vocab, self.secret, self.max_turns = settings.vocab, secret, settings.max_attempts
        self.instructions = INSTRUCTIONS.format_map({**dict(settings), "vocab": " ".join(self.vocab)})
        self.action_format = f"Put your guess, {len(secret)} characters separated by spaces, inside <action></action>."
        self.attempts, self.opened, self.reference = 0, False, self._written(secret)
        self.known = LockPosterior(self.vocab, [self.vocab] * len(secret))

    async def step(self, action: Action) -> Observation:
        length = len(self.secret)
        guess = read_guess(action.text, self.vocab, length)
        if guess is None:
            return Observation(f"Invalid guess: give {length} different characters of {self.vocab}.", valid=False)
        marks = feedback(guess, self.secret)
        self.attempts += 1
        self.opened = guess == self.secret
        self.known = self.known.after(guess, marks)
        lines = (f"{name}:{c} {mark}" for name, c, mark in zip(position_names(length), guess, marks))
        return Observation("\n".join(lines), done=self.opened)

    async def score(self, episode: Episode) -> Score:
        if not self.opened:
            return Score(-1.0, metrics={"regret": self.max_turns})
        return Score((self.max_turns + 1 - self.attempts) / self.max_turns, True, {"regret": self.attempts})

    def posterior(self) -> LockPosterior:
        return self.known

    def teacher_action(self, rng: random.Random) -> Action:
        return Action("action", self._written(self.known.sample(rng)))

    def _written(self, code: Sequence[str]) -> str:
        return ("" if self.vocab.isdigit() else " ").join(code)

    async def score_answer(self, action: Action) -> float:
        return float(read_guess(action.text, self.vocab, len(self.secret)) == self.secret)


def read_guess(text: str, vocab: str, length: int) -> str | None:
    """Returns the code in `123`, `1 2 3`, `['1', '2', '3']` or the like; None unless it is a legal guess."""
    if vocab in (vocab.lower(), vocab.upper()):
        text = text.lower() if vocab == vocab.lower() else text.upper()
    readings = (
        "".join(c for c in text if c in vocab or c.isalnum()),
        # These two are for vocabularies that hold punctuation themselves.
        "".join(character for _, character in re.findall(r"""(['"])(\S)\1""", text)),
        text.strip().removeprefix("[").removesuffix("]").replace(" ", "")[::2] if text.count(",") >= length - 1 else "",
    )
    return next((g for g in readings[: 1 if vocab.isalnum() else 3] if _legal(g, vocab, length)), None)


def _legal(guess: str, vocab: str, length: int) -> bool:
    return len(guess) == len(set(guess) & set(vocab)) == length
