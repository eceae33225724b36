"""Mastermind: find four digits from counts of exact and partial matches."""

import random
import re
from pathlib import Path

from abbel_cli import Action, Game, Observation, Task
from abbel_cli.data.games import GameFile, Instance, Prompts
from abbel_cli.envs.games.base import PaprikaEnvironment, PaprikaGame, optional_data
from abbel_cli.envs.games.mastermind_posterior import CODES, LENGTH, MastermindPosterior, code, feedback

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
        return GameFile(Prompts(agent=INSTRUCTIONS, max_turns=12), splits)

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
