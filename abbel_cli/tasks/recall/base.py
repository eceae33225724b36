"""What the recall tasks share: a horizon, splits that never overlap, and a stream that ends in one question."""

import random
from abc import abstractmethod
from collections.abc import Sequence
from itertools import count

from pydantic import Field

from abbel_cli import Action, Environment, Episode, Game, Observation, Score, Split, Task, derive_seed
from abbel_cli.core.records import task_key

_SPLITS_BY_HASH = ("test", "validation", *["train"] * 6)
_NEVER_REPEATS = 64
"""Past this many turns there are so many tasks that two draws are never equal."""


class RecallEnvironment(Environment):
    class Settings(Environment.Settings):
        turns: int = Field(12, ge=4, le=10_000, description="The horizon.")

    @abstractmethod
    def generate(self, rng: random.Random) -> Task: ...

    def draw(self, split: Split, index: int, seed: int) -> Task:
        """Draws until a task falls in the split. A task's own hash decides that, so no test task is ever trained on."""
        tasks = (self.generate(random.Random(derive_seed(seed, split, index, attempt))) for attempt in count())
        if self.settings.turns > _NEVER_REPEATS:
            return next(tasks)
        wanted = "train" if split == "warm-start" else split
        return next(t for t in tasks if _SPLITS_BY_HASH[derive_seed(task_key(t)) % len(_SPLITS_BY_HASH)] == wanted)


class StreamSettings(RecallEnvironment.Settings):
    passive: bool = Field(True, description="Show the lines one after another, without an action between them.")


class StreamGame(Game):
    """Shows lines one at a time, and then asks one question."""

    question: str

    def __init__(self, lines: Sequence[str], passive: bool) -> None:
        self.lines, self.max_turns, self.opens_passively = lines, len(lines) + 1, passive
        self.read, self.reward = 0, 0.0

    @abstractmethod
    def take_in(self, line: int) -> None:
        """Updates the true state with a line that is being shown."""

    @abstractmethod
    def teacher_answer(self) -> str: ...

    def hint(self) -> str:
        return self.question if self.read == len(self.lines) else "Say next."

    def answer_hint(self) -> str:
        return self.question

    async def proceed(self) -> Observation:
        self.take_in(self.read)
        self.read += 1
        return Observation(self.lines[self.read - 1], passive=self.opens_passively and self.read < len(self.lines))

    async def step(self, action: Action) -> Observation:
        if self.read < len(self.lines):
            return await self.proceed()
        self.reward = await self.score_answer(action)
        return Observation("Done.", done=True)

    async def score(self, episode: Episode) -> Score:
        return Score(self.reward, self.reward == 1)

    def teacher_action(self, rng: random.Random) -> Action:
        return Action("action", self.teacher_answer() if self.read == len(self.lines) else "next")
