"""Wordle: find a five-letter word from feedback on each letter."""

import random
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files
from pathlib import Path

from pydantic import Field

from abbel_cli import Action, Game, Observation, Task, derive_seed
from abbel_cli.data.games import GameFile, Instance, Prompts
from abbel_cli.envs.games.base import PaprikaEnvironment, PaprikaGame, optional_data
from abbel_cli.envs.games.wordle_posterior import LENGTH, Rule, WordlePosterior, feedback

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
            splits["train" if derive_seed(word) % 4 else "eval"].append(Instance(env=word, agent="word"))
        return GameFile(Prompts(agent=INSTRUCTIONS, max_turns=6), splits)

    @cached_property
    def _lexicons(self) -> list[list[str]]:
        """The teacher's words. While it can, it keeps to those of training, so that a warm start shows no others."""
        everything = [instance.env for instances in self.content.splits.values() for instance in instances]
        return [[task["secret"] for task in self.tasks("train")], everything]

    def start(self, task: Task, rng: random.Random) -> Game:
        return WordleGame(self.prompts, task, self.settings.letter_rule, self._lexicons)


class WordleGame(PaprikaGame):
    action_format = "Put your guess, one word of five letters, inside <answer></answer>."

    def __init__(self, prompts: Prompts, task: Task, rule: Rule, lexicons: Sequence[Sequence[str]]) -> None:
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
