"""The combination lock: find a code of distinct characters from per-position feedback."""

import itertools
import math
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from abbel_cli import Action, Environment, Episode, Game, Observation, Score, Split, Task, derive_seed, position_names
from abbel_cli.envs.lock_posterior import LockPosterior, feedback

MAX_LISTED_SECRETS = 10_000

INSTRUCTIONS = """\
You are opening a combination lock. Its secret code is {length} different characters, each one of: {vocab}.
A guess is also {length} different characters from that list, in order. After each guess you are told one of three \
things about each of its characters:
- correct: the code has this character in this position;
- elsewhere: the code has this character, but in another position;
- absent: the code does not have this character.
You have {max_attempts} attempts. Open the lock in as few as you can."""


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

    @classmethod
    def test_defaults(cls, settings: Settings) -> Mapping[str, Any]:
        """The paper's lock is tested on unseen characters. Any other lock is tested as it is."""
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
        """Guessing distinct codes at random, with no regard for feedback."""
        return {"random_success": min(1.0, self.settings.max_attempts / self.size)}


class Lock(Game):
    def __init__(self, settings: ComboLock.Settings, secret: str) -> None:
        self.vocab, self.secret, self.max_turns = settings.vocab, secret, settings.max_attempts
        self.instructions = INSTRUCTIONS.format_map({**dict(settings), "vocab": " ".join(self.vocab)})
        self.action_format = f"Put your guess, {len(secret)} characters separated by spaces, inside <action></action>."
        self.attempts, self.opened = 0, False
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
        return Action("action", ("" if self.vocab.isdigit() else " ").join(self.known.sample(rng)))

    async def score_answer(self, action: Action) -> float:
        return float(read_guess(action.text, self.vocab, len(self.secret)) == self.secret)


def read_guess(text: str, vocab: str, length: int) -> str | None:
    """The code in `123`, `1 2 3`, `['1', '2', '3']` or the like; None unless it is a legal guess."""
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
