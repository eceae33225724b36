"""The games of TextWorldExpress, with its folds and gold paths. One JVM serves all episodes."""

import json
import random
import shutil
from collections.abc import Sequence
from typing import Any

from pydantic import Field

from abbel_cli import Action, Clients, Environment, Episode, Game, Observation, Score, Split, Task, UserError, require
from abbel_cli.util.errors import first_line

_FOLDS = {"train": "train", "validation": "dev", "test": "test"}
_REMEMBERED_ACTIONS = 6


class TextWorld(Environment):
    """Play one of TextWorldExpress's games."""

    class Settings(Environment.Settings):
        game: str = Field("coin", description="Such as coin, cookingworld, twc, mapreader or simonsays.")
        game_params: str = Field("", description="The game's own, as in numLocations=5,includeDoors=0.")
        max_turns: int = Field(50, ge=1, description="Actions in an episode.")
        list_actions: bool = Field(True, description="Show the valid actions with each action call.")

    settings: Settings

    async def open(self, clients: Clients) -> None:
        require("textworld_express", "textworld")
        if not shutil.which("java"):
            raise UserError("TextWorldExpress needs Java; install it, as with `apt install default-jre-headless`.")
        from textworld_express import TextWorldExpressEnv

        self._host = host = TextWorldExpressEnv()
        clients.callback(host._gateway.java_process.wait, 10)  # Or its finalizer would write to a closed pipe.
        clients.callback(host.close)
        try:
            host.load(self.settings.game, self.settings.game_params)
        except ValueError as error:
            raise UserError(f"TextWorldExpress cannot load the game ({first_line(error)}); check --game.") from None
        seeds = host.getValidSeedsTrain(), host.getValidSeedsDev(), host.getValidSeedsTest()
        self._tasks = {
            fold: [{"fold": fold, "seed": seed} for seed in own] for fold, own in zip(_FOLDS.values(), seeds)
        }

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[_FOLDS[split]]

    def start(self, task: Task, rng: random.Random) -> Game:
        # The package's own class would start a JVM for each game.
        return TextWorldGame(self._host._gateway.jvm.textworldexpress.runtime.PythonInterface(), task, self.settings)


class TextWorldGame(Game):
    instructions = "You are playing a text game, one command at a time."
    invalid_spends_turn = True

    def __init__(self, server: Any, task: Task, settings: TextWorld.Settings) -> None:
        server.load(settings.game, settings.game_params)
        self.state = json.loads(server.generateNewGameJSON(task["seed"], task["fold"], True))
        self.server, self.max_turns, self.lists_actions = server, settings.max_turns, settings.list_actions
        self.task = f"{server.getTaskDescription()}\n\nAt the start: {self.state['observation'].strip()}"
        self.gold, self.played = list(server.getGoldActionSequence()), list[str]()

    def hint(self) -> str:
        return f"Valid actions: {', '.join(sorted(self.state['validActions']))}." if self.lists_actions else ""

    async def step(self, action: Action) -> Observation:
        command = {valid.lower(): valid for valid in self.state["validActions"]}.get(action.text.lower())
        if command is None:
            return Observation("That is not a valid action.", valid=False)
        self.played.append(command)
        self.state = state = json.loads(self.server.stepJSON(command))
        return Observation(state["observation"].strip(), done=self.has_won or state["taskfailure"])

    @property
    def has_won(self) -> bool:
        return self.state["tasksuccess"] or self.state["score"] >= 1

    async def score(self, episode: Episode) -> Score:
        return Score(self.state["score"], self.has_won)

    def teacher_action(self, rng: random.Random) -> Action:
        """Follows the gold path, and once off it, takes any valid action."""
        ahead = self.gold[len(self.played) :] if self.played == self.gold[: len(self.played)] else []
        return Action("action", ahead[0]) if ahead else self.trial_action(rng)

    def trial_action(self, rng: random.Random) -> Action:
        return Action("action", rng.choice(sorted(self.state["validActions"])))

    def teacher_belief(self) -> str:
        return f"Did: {', '.join(self.played[-_REMEMBERED_ACTIONS:])}\nSaw: {self.state['observation'].strip()}"
