"""The ColBench environment and its game."""

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from abbel_cli import Action, Clients, Environment, Episode, Game, Observation, Score, Split, Task, UserError
from abbel_cli.core.settings import PAPER_SETTINGS
from abbel_cli.tasks.colbench import data
from abbel_cli.tasks.colbench.scoring import Scorer
from abbel_cli.tasks.colbench.simulator import SimulatedUser

INSTRUCTIONS = """\
A user wants a Python function written to their own requirements, and their request leaves some of those out. \
Find the missing details by asking the user short, simple questions; each answer is two sentences at most. \
Then submit the whole function, with the signature that the request gives. It is run on hidden tests.
You have {max_turns} turns. Each is one question or your submission, and submitting ends the conversation, \
so the last turn must be your code."""
LAST_TURN = "This is your last turn: submit your code now, inside <code></code>."


class ColBench(Environment):
    """Question a simulated user, then write the Python function that they want."""

    class Settings(Environment.Settings):
        data: Path | None = Field(None, description="A prepared folder or a file of tasks; by default, the hub's.")
        simulator_model: str = Field(min_length=1, description="Plays the user; the paper's is google/gemma-3-27b-it.")
        simulator_url: str | None = Field(None, description="Its OpenAI-compatible server; without one it runs here.")
        simulator_key_env: str | None = Field(None, description="The environment variable with that server's key.")
        max_turns: int = Field(10, ge=1, description="Turns in an episode, the submission included.")
        test_seconds: float = Field(1.0, gt=0, le=600, description="The time that submitted code has for each test.")
        trained_on: Path | None = Field(
            None, description="A file that was trained on; testing passes over those tasks. A run sets it."
        )

        @field_validator("data", "trained_on")
        @classmethod
        def _absolute(cls, path: Path | None) -> Path | None:
            return path and path.expanduser().resolve()

    settings: Settings
    defaults = {**PAPER_SETTINGS, "max_reply_tokens": 1000}

    @classmethod
    def test_defaults(cls, settings: Settings) -> Mapping[str, Any]:
        """Leaves a file's trained tasks out of the test. Otherwise a file is tested whole."""
        return {"trained_on": str(settings.data)} if settings.data and not settings.data.is_dir() else {}

    async def open(self, clients: Clients) -> None:
        settings, progress = self.settings, clients.progress
        self.data = data.load(settings.data, progress)
        if settings.data and settings.data.is_file():
            self.data.splits["test"] = data.read_tasks(settings.data)
        if settings.trained_on:
            if not settings.trained_on.exists():
                raise UserError(f"{settings.trained_on}, which was trained on, is gone; name it with --trained-on.")
            used = data.load(settings.trained_on, progress).splits
            self.data.splits["test"] = data.without(self.data.splits["test"], used["train"] + used["validation"])
            progress.note(f"{len(self.data.splits['test'])} test tasks remain after those that training uses.")
        self.scorer = Scorer(settings.test_seconds, progress)
        await self.scorer.sandbox.check()
        self.simulator = await clients.model(
            settings.simulator_model, settings.simulator_url, settings.simulator_key_env
        )

    def tasks(self, split: Split) -> Sequence[Task]:
        return self.data.splits[split]

    def scoring_rule(self) -> str:
        return "only plain values take part in a test"

    def data_files(self) -> Sequence[Path]:
        return self.data.files

    def start(self, task: Task, rng: random.Random) -> Game:
        user = SimulatedUser(self.simulator, task, rng.getrandbits(32))
        return Collaboration(task, user, self.scorer, self.settings.max_turns)


class Collaboration(Game):
    action_tags = ("ask", "code")
    counts_content_only = True
    action_format = "Put one question for the user inside <ask></ask>, or your final code inside <code></code>."

    def __init__(self, record: Task, user: SimulatedUser, scorer: Scorer, max_turns: int) -> None:
        self.record, self.user, self.scorer, self.max_turns = record, user, scorer, max_turns
        self.instructions = INSTRUCTIONS.format(max_turns=max_turns)
        self.task, self.reference = record["problem_description"], record["ground_truth"]
        self.questions = 0
        self.submission: Action | None = None

    def hint(self) -> str:
        left = self.max_turns - self.questions - 1
        return f"Turns left after this one: {left}. Your last turn must be your code." if left else LAST_TURN

    def answer_hint(self) -> str:
        return LAST_TURN

    async def step(self, action: Action) -> Observation:
        if action.tag == "code":
            self.submission = action
            return Observation("Your code was submitted.", done=True)
        self.questions += 1
        if self.questions >= self.max_turns:
            return Observation("No turn is left for your code.")
        return Observation(await self.user.answer(action.text))

    async def score_answer(self, action: Action) -> float:
        return (await self.scorer.score(self.record, action.text)).pass_rate if action.tag == "code" else 0.0

    async def score(self, episode: Episode) -> Score:
        pass_rate = await self.score_answer(self.submission) if self.submission else 0.0
        metrics = {
            "pass_rate": pass_rate,
            "submitted": self.submission is not None,
            "questions": self.questions,
            "withheld_replies": self.user.withheld,
            "unanswered": self.user.unanswered,
        }
        return Score(pass_rate, pass_rate == 1, metrics)
