"""The plain records that pass between stages. Every reported number can be recomputed from them."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, Field, InstanceOf
from pydantic_core import to_jsonable_python

Message = dict[str, str]
Task = dict[str, Any]
Kind = Literal["action", "belief"]
End = Literal["finished", "out_of_turns", "out_of_calls", "overflow", "parse_failure", "error"]


def task_key(task: Task) -> str:
    """Equal for equal tasks, whether they were just drawn or read back from a stored episode."""
    return json.dumps(to_jsonable_python(task, fallback=str), sort_keys=True)


@dataclass(frozen=True)
class Tokens:
    """Exactly the ids that a local engine received and produced. Training never encodes text again."""

    prompt: list[int]
    reply: list[int]
    logprobs: list[float]
    inserted: range = range(0)
    """Positions of the reply that abbel wrote, not the model. They carry no loss."""


class Reply(BaseModel):
    """What an engine returns."""

    reply: str
    prompt_tokens: int
    reply_tokens: int
    """Reasoning included."""
    reasoning_tokens: int = 0
    """Reasoning that a server billed and kept out of the reply's text."""
    cut_off: bool = False
    cost: float | None = None
    tokens: InstanceOf[Tokens] | None = Field(None, exclude=True, repr=False)


class Call(Reply):
    """One request to the policy, with its reply."""

    kind: Kind
    turn: int
    messages: list[Message]
    parsed: bool = True


class Turn(BaseModel):
    """One action, what came of it, and the belief written afterwards."""

    action: str | None
    """None when the reply held no action."""
    tag: str | None = None
    observation: str
    valid: bool = True
    belief: str | None = None
    belief_tokens: int = 0
    truth: str | None = None
    """The exact posterior after this turn, where the environment knows it."""
    belief_correct: bool | None = None
    """Whether the belief matches the truth; None when it is not in the teacher's notation."""


class Pair(BaseModel):
    """A belief of the episode and a second one from the same prompt: a GRPO group of its own."""

    turn: int
    first: int
    """The index of the episode's own belief among its calls."""
    second: Call
    second_belief: str | None
    belief_tokens: tuple[int, int]
    grades: tuple[float | None, float | None]
    """None where the grader abstained, which drops the pair."""
    advantages: tuple[float, float] = (0.0, 0.0)

    @property
    def used(self) -> bool:
        return None not in self.grades


class Episode(BaseModel):
    """One task, played once."""

    env: str
    model: str = ""
    step: int | None = None
    mode: str
    variant: dict[str, Any] = {}
    """The settings that tell its row from others of the same evaluation."""
    index: int = 0
    """The task's place in the seeded order. Equal indices of one split and seed are equal tasks."""
    task: Task
    reward: float | None = None
    """None after an infrastructure error."""
    success: bool = False
    end: End = "error"
    error: str | None = None
    metrics: dict[str, float] = {}
    """The environment's own figures."""
    max_turns: int = 0
    fixed_tokens: int = 0
    """Tokens of the instructions and the task, which every call repeats."""
    turns: list[Turn] = []
    calls: list[Call] = []
    run: str | None = None
    group: int | None = None
    advantage: float | None = None
    pairs: list[Pair] = []

    @property
    def failed(self) -> bool:
        return self.end == "error"

    @property
    def peak_tokens(self) -> int:
        """The largest call, prompt and reply together."""
        return max((call.prompt_tokens + call.reply_tokens for call in self.calls), default=0)

    @property
    def peak_belief_tokens(self) -> int:
        return max((turn.belief_tokens for turn in self.turns), default=0)
