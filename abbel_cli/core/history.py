"""The chat history that an outside agent sends with each request, read as a task and its turns."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from itertools import pairwise
from typing import Any, NamedTuple, Self

from pydantic_core import to_json

from abbel_cli.core.messages import Message, ToolCall, ToolSchema
from abbel_cli.core.records import Reply
from abbel_cli.core.replies import THINK

_SYSTEM = ("system", "developer")


class PastTurn(NamedTuple):
    """A reply, as the agent has kept it, and all that the agent added before the next one."""

    text: str
    calls: tuple[ToolCall, ...] = ()
    results: tuple[str, ...] = ()
    remark: str = ""
    """The text of the messages that are no tool's result."""

    @classmethod
    def read(cls, reply: Message, after: Sequence[Message]) -> Self:
        """Raises a ValueError unless each tool call has one result."""
        calls = tuple(
            ToolCall(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in reply.get("tool_calls") or ()
        )
        results = [message for message in after if message["role"] == "tool"]
        called, answered = [call.id for call in calls], [result.get("tool_call_id", "") for result in results]
        if called != answered:
            if sorted(called) != sorted(answered):
                raise ValueError("each tool call must be followed by one `tool` message with its `tool_call_id`")
            results.sort(key=lambda result: called.index(result["tool_call_id"]))
        thought, text = reply.get("reasoning_content") or reply.get("reasoning"), _text(reply)
        remark = "\n\n".join(_text(message) for message in after if message["role"] != "tool")
        whole = f"{THINK.open}{thought}{THINK.close}{text}" if thought else text
        return cls(whole, calls, tuple(map(_text, results)), remark)

    @property
    def reply(self) -> Reply:
        return Reply(reply=self.text, tool_calls=self.calls, prompt_tokens=0, reply_tokens=0)

    @property
    def characters(self) -> int:
        return len(self.text) + len(self.remark) + sum(map(len, self.results)) + sum(map(_call_size, self.calls))


@dataclass(frozen=True)
class History:
    instructions: str
    task: str
    """All that comes before the first reply, but for the system's messages."""
    tools: Sequence[ToolSchema]
    turns: Sequence[PastTurn]
    keys: Sequence[bytes]
    """Number n is a hash of the instructions, the task, the tools and the first n turns."""
    opening_characters: int

    @classmethod
    def read(cls, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> Self:
        """Raises a ValueError for messages that are no conversation."""
        bounds = [*(n for n, message in enumerate(messages) if message["role"] == "assistant"), len(messages)]
        turns = [PastTurn.read(messages[start], messages[start + 1 : end]) for start, end in pairwise(bounds)]
        opening = messages[: bounds[0]]
        instructions = "\n\n".join(_text(message) for message in opening if message["role"] in _SYSTEM)
        task = PastTurn.read({}, [message for message in opening if message["role"] not in _SYSTEM]).remark
        digest = blake2b(start := to_json([instructions, task, tools]), digest_size=20)
        keys = [digest.digest()]
        for turn in turns:
            digest.update(to_json(turn))
            keys.append(digest.digest())
        return cls(instructions, task, tools, turns, keys, len(start))

    @property
    def characters(self) -> int:
        return self.opening_characters + sum(turn.characters for turn in self.turns)


def _call_size(call: ToolCall) -> int:
    return len(call.name) + len(call.arguments)


def _text(message: Message) -> str:
    content: Any = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
