"""Guess a number from "higher" and "lower". Replace the rules with your own.

abbel env check template.yaml    finds broken rules, without a model
abbel play template.yaml --human lets you play
abbel train template.yaml        trains
"""

import random

from pydantic import Field

from abbel_cli import Action, Environment, Episode, Game, Observation, Score, Split, Task


class TemplateEnv(Environment):
    """One object serves a whole job. It holds the tasks, and nothing of any one episode."""

    name = "template"

    class Settings(Environment.Settings):
        """Each field is a flag and a recipe key."""

        highest: int = Field(9, ge=2, description="The largest secret.")
        guesses: int = Field(3, ge=1, description="Guesses in an episode.")

    def tasks(self, split: Split) -> list[Task]:
        """With real data, return different tasks for "train", "validation" and "test"."""
        return [{"secret": number} for number in range(1, self.settings.highest + 1)]

    def start(self, task: Task, rng: random.Random) -> Game:
        """Take any further randomness from `rng`, so that the episodes of a group are comparable."""
        return TemplateGame(task["secret"], self.settings.highest, self.settings.guesses)


class TemplateGame(Game):
    """One episode."""

    def __init__(self, secret: int, highest: int, guesses: int) -> None:
        self.instructions = f"Guess my number, from 1 to {highest}."
        self.action_format = "Write <action>number</action>."
        self.max_turns = guesses
        self.secret, self.low, self.high, self.won = secret, 1, highest, False

    async def step(self, action: Action) -> Observation:
        try:
            guess = int(action.text)
        except ValueError:
            return Observation("That is not a number.", valid=False)
        if guess == self.secret:
            self.won = True
            return Observation("Right.", done=True)
        if guess < self.secret:
            self.low = max(self.low, guess + 1)
            return Observation(f"It is higher than {guess}.")
        self.high = min(self.high, guess - 1)
        return Observation(f"It is lower than {guess}.")

    async def score(self, episode: Episode) -> Score:
        """The reward goes here. Each of `metrics` is logged beside it."""
        return Score(reward=float(self.won), success=self.won, metrics={"candidates": self.high - self.low + 1})

    # A teacher is optional. A small model imitates it first, and so learns the format.

    def teacher_action(self, rng: random.Random) -> Action:
        return Action("action", str(rng.randint(self.low, self.high)))

    def teacher_belief(self) -> str:
        return f"{self.low} to {self.high}"
