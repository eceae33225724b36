"""What a reward function is given, how it is weighted, and the rewards that abbel ships."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from abbel_cli import Call, Task, Turn, exact_match, f1
from abbel_cli.tasks.answers import same_answer, term_f1
from abbel_cli.tasks.tools.tool import EpisodeState, name_of

Matching = Literal["value", "published"]


@dataclass(frozen=True)
class Attempt:
    """A finished episode, as a reward function sees it."""

    task: Task
    """The dataset's row, with all its columns."""
    answer: str | None
    """None if the agent never answered."""
    aliases: list[str]
    """The right answers."""
    turns: list[Turn]
    calls: list[Call]
    """Every call, for actions and for beliefs."""
    matching: Matching = "value"
    state: EpisodeState = field(default_factory=EpisodeState)
    """What the episode's tools have kept."""

    @property
    def replies(self) -> list[str]:
        """The whole text of each action call's reply, well-formed or not. Native calls are in `Call.tool_calls`."""
        return [call.reply for call in self.calls if call.kind == "action"]


RewardFunction = Callable[[Attempt], float | Awaitable[float]]


@dataclass(frozen=True)
class Reward:
    """One term of the reward. Its unweighted value is logged as `reward_NAME`."""

    function: RewardFunction
    weight: float = 1.0
    name: str = ""
    """By default the function's name, without a final `_reward`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.name or name_of(self.function).removesuffix("_reward"))


def format_reward(attempt: Attempt) -> float:
    """Returns the share of action replies that held an answer, or a tool call with acceptable arguments."""
    return sum(turn.valid for turn in attempt.turns) / max(len(attempt.turns), 1)


def exact_match_reward(attempt: Attempt) -> float:
    return (same_answer if attempt.matching == "value" else exact_match)(attempt.answer or "", attempt.aliases)


def f1_reward(attempt: Attempt) -> float:
    return (term_f1 if attempt.matching == "value" else f1)(attempt.answer or "", attempt.aliases)
