"""The plain records that pass between stages. Every reported number can be recomputed from them."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, InstanceOf, SkipValidation, model_validator
from pydantic_core import to_jsonable_python

from abbel_cli.core.messages import Message as Message
from abbel_cli.core.messages import ToolCall
from abbel_cli.core.replies import split_reply

Task = dict[str, Any]
Kind = Literal["action", "belief"]
End = Literal["finished", "out_of_turns", "out_of_calls", "overflow", "parse_failure", "fault", "error"]
"""A `fault` is an exception in the user's code; an `error` is an outage."""


def task_key(task: Task) -> str:
    """Returns text that is equal for equal tasks, whether they were just drawn or read from a stored episode."""
    return json.dumps(to_jsonable_python(task, fallback=str), sort_keys=True)


def task_hash(task: Task) -> bytes:
    return hashlib.blake2b(task_key(task).encode(), digest_size=8).digest()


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
    """The whole text, with any thought inside <think></think>, and without its `tool_calls`."""
    answer: str = Field(default_factory=lambda fields: split_reply(fields.get("reply", "")).answer)
    """The text outside the thought. Actions and beliefs are read from this alone."""
    tool_calls: tuple[ToolCall, ...] = Field((), exclude_if=lambda calls: not calls)
    """Those that it made in the model's own format."""
    malformed_call: bool = Field(False, exclude_if=lambda malformed: not malformed)
    """Whether it began such a call, which could not be read. The text then holds it."""
    prompt_tokens: int
    reply_tokens: int
    """Reasoning included."""
    reasoning_tokens: int = 0
    """Reasoning that a server billed and kept out of the reply's text."""
    cut_off: bool = False
    cost: float | None = None
    dropped_parameters: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    """Those of the request that its server rejected, and was then asked without."""
    tokens: InstanceOf[Tokens] | None = Field(None, exclude=True, repr=False)


class PromptDelta(BaseModel):
    """How a file holds a prompt that continues an earlier call's, so that a history is stored once."""

    call: int
    messages: int
    """The number of that call's messages that this prompt starts with."""
    characters: int
    """The first new message starts with this many characters of that call's next one."""
    new: list[Message | tuple[int, int]]
    """A pair stands for that call's messages from the first number up to the second."""

    def applied(self, earlier: list[Message]) -> list[Message]:
        new = [one for part in self.new for one in (earlier[slice(*part)] if isinstance(part, tuple) else [part])]
        if self.characters:
            new[0] = {**new[0], "content": earlier[self.messages]["content"][: self.characters] + new[0]["content"]}
        return earlier[: self.messages] + new


class Call(Reply):
    """One request to the policy, with its reply."""

    kind: Kind
    turn: int
    messages: SkipValidation[list[Message]] = []  # Validation would copy the whole history for each call.
    parsed: bool = True
    cached_tokens: int | None = None
    """The longest start of its prompt that an earlier call of the episode computed. Format version 1 lacks it."""
    advantage: float | None = Field(None, exclude_if=lambda advantage: advantage is None)
    """Under `--discount`, its own in place of the episode's."""
    prompt_delta: PromptDelta | None = Field(None, exclude=True, repr=False)
    """Set only while an episode is being read."""


NO_CALL = Call(reply="", prompt_tokens=0, reply_tokens=0, kind="action", turn=0)
"""Stands in where a token counter asks for a nearby call, and there is none."""


class Turn(BaseModel):
    """One action, what came of it, and the belief written afterwards."""

    action: str | None
    """None when the reply held no action, and after a passive observation, which asks for none."""
    tag: str | None = None
    observation: str
    valid: bool = True
    reward: float = Field(0.0, exclude_if=lambda reward: not reward)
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
    split: str | None = None
    task: Task
    reward: float | None = None
    """None after an outage or a fault."""
    success: bool = False
    end: End = "error"
    error: str | None = None
    metrics: dict[str, float] = {}
    """The environment's own figures."""
    max_turns: int = 0
    fixed_tokens: int = 0
    """Tokens of the instructions and the task, which every call repeats."""
    peak_content_tokens: int | None = None
    """The largest call, counting only beliefs, actions, observations and replies; for games that ask for it."""
    turns: list[Turn] = []
    calls: list[Call] = []
    run: str | None = None
    group: int | None = None
    advantage: float | None = None
    pairs: list[Pair] = []

    @model_validator(mode="after")
    def _rebuild_prompts(self) -> Self:
        for call in [*self.calls, *(pair.second for pair in self.pairs)]:
            if delta := call.prompt_delta:
                if not 0 <= delta.call < len(self.calls):
                    raise ValueError(f"there is no call {delta.call}")
                call.messages, call.prompt_delta = delta.applied(self.calls[delta.call].messages), None
        return self

    @property
    def failed(self) -> bool:
        """Whether an outage ended it, which leaves it out of every mean."""
        return self.end == "error"

    @property
    def peak_tokens(self) -> int:
        """The largest call, prompt and reply together."""
        return max((call.prompt_tokens + call.reply_tokens for call in self.calls), default=0)

    @property
    def uncached_tokens(self) -> int | None:
        """The tokens that a server with a perfect prefix cache would compute for it."""
        if any(call.cached_tokens is None for call in self.calls):
            return None
        return sum(call.prompt_tokens + call.reply_tokens - (call.cached_tokens or 0) for call in self.calls)

    @property
    def peak_belief_tokens(self) -> int:
        return max((turn.belief_tokens for turn in self.turns), default=0)


@dataclass(frozen=True)
class Action:
    tag: str
    text: str
    calls: tuple[ToolCall, ...] = ()
    """A reply's native tool calls. `tag` is then the name of the first, and `text` shows them all."""
