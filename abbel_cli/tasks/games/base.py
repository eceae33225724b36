"""What the six games share: their files, their splits, the step counter and the score."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, field_validator

from abbel_cli import Action, Environment, Episode, Game, Observation, Score, Split, Task, UserError
from abbel_cli.core.settings import PAPER_SETTINGS
from abbel_cli.tasks.games.data import DEFAULT_FOLDER, GameFile, GamePrompts, find_game, read_game
from abbel_cli.util.hashing import is_held_out

_VALIDATION_SHARE = 10
_FORMAT_REQUEST = re.compile(r"(?<![^.!?\n])[^.!?\n]*<Think>.*?</Think>\s*(<Answer>.*?</Answer>)? *", re.DOTALL)


def optional_data(game: str) -> Any:
    """Returns the `data` setting of a game with built-in instances. It is decided once, so a run records it."""
    return Field(
        default_factory=lambda: DEFAULT_FOLDER.resolve() if (DEFAULT_FOLDER / f"{game}.json").exists() else None,
        description=f"The game's file, or its folder. Without one here or in {DEFAULT_FOLDER}, built-in secrets.",
    )


class PaprikaEnvironment(Environment):
    class Settings(Environment.Settings):
        data: Path | None = Field(DEFAULT_FOLDER, validate_default=True, description="The game's file, or its folder.")
        max_turns: int | None = Field(None, ge=1, description="Steps in an episode; by default the game's own.")
        test_split: Literal["eval", "train", "LMRL-Gym"] = Field("eval", description="The instances to evaluate on.")

        @field_validator("data")
        @classmethod
        def _absolute(cls, path: Path | None) -> Path | None:
            return path and path.expanduser().resolve()

    settings: Settings
    defaults = PAPER_SETTINGS
    calls_per_turn = 0
    """Those that the game itself makes to other models."""

    def built_in(self) -> GameFile:
        """Returns what is played without a file."""
        raise UserError(f"{self.name} needs PAPRIKA's file; run `abbel prepare-data games`, or pass --data.")

    @cached_property
    def file(self) -> Path | None:
        return self.settings.data and find_game(self.settings.data, self.name)

    @cached_property
    def content(self) -> GameFile:
        return read_game(self.file, self.name) if self.file else self.built_in()

    @cached_property
    def prompts(self) -> GamePrompts:
        """The prompts, without the agent's own request for a format, which would contradict that of a belief call."""
        given = self.content.prompts
        agent, max_turns = _FORMAT_REQUEST.sub("", given.agent), self.settings.max_turns or given.max_turns
        return given.model_copy(update={"agent": re.sub(r"\n\s*\n", "\n\n", agent).strip(), "max_turns": max_turns})

    @cached_property
    def _tasks(self) -> dict[str, list[Task]]:
        """The splits. Validation takes a tenth of the file's `train`, and no secret that is tested is trained on."""
        splits = {
            name: [{"secret": instance.env, "public": instance.agent} for instance in instances]
            for name, instances in self.content.splits.items()
        }
        tested = self.settings.test_split
        tested_secrets = {task["secret"].lower() for task in splits["eval" if tested == "train" else tested]}
        tasks: dict[str, list[Task]] = {"train": [], "validation": []}
        for task in splits["train"]:
            if (secret := task["secret"].lower()) not in tested_secrets:
                tasks["validation" if is_held_out(secret, _VALIDATION_SHARE, "validation") else "train"].append(task)
        return {**tasks, "test": tasks["train"] if tested == "train" else splits[tested]}

    def tasks(self, split: Split) -> Sequence[Task]:
        return self._tasks[split]

    def data_files(self) -> Sequence[Path]:
        return [self.file] if self.file else []


class PaprikaGame(Game):
    action_tags = ("answer",)
    action_format = "Put your move inside <answer></answer>."
    invalid_spends_turn = True

    def __init__(self, prompts: GamePrompts, task: Task) -> None:
        self.secret, self._public = task["secret"], task["public"]
        self.instructions, self.max_turns, self.reference = self.fill(prompts.agent), prompts.max_turns, self.secret
        self.won = False

    def fill(self, template: str | None) -> str:
        return (template or "").format(env=self.secret, agent=self._public)

    def hint(self) -> str:
        return f"This is step {self.turns_used + 1} of {self.max_turns}."

    async def step(self, action: Action) -> Observation:
        return await self.play(action.text.strip().lower())

    async def score_answer(self, action: Action) -> float:
        return float(await self.wins(action.text.strip().lower()))

    async def score(self, episode: Episode) -> Score:
        steps = {"steps_to_win": len(episode.turns) / self.max_turns} if self.won else {}
        return Score(float(self.won), self.won, steps | self.metrics())

    @abstractmethod
    async def play(self, move: str) -> Observation: ...

    @abstractmethod
    async def wins(self, move: str) -> bool: ...

    def metrics(self) -> dict[str, float]:
        return {}
