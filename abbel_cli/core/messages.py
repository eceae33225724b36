"""Chat messages in OpenAI's shape, with text as their content.

A prompt's first message also holds the request's `tools` and `chat_template_kwargs`, if it has any. So the list of
messages alone decides the tokens, wherever it is counted, stored or trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

Message = dict[str, Any]
ToolSchema = dict[str, Any]
"""An entry of OpenAI's `tools`."""
_REQUEST_FIELDS = ("tools", "chat_template_kwargs")
_EMPTY = "(empty)"  # Many servers and chat templates refuse a message without text.


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    """JSON, unless the model erred."""

    def __str__(self) -> str:
        return f"{self.name}({self.arguments})"

    def in_message(self) -> dict[str, Any]:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


def user(text: str) -> Message:
    return {"role": "user", "content": text if text.strip() else _EMPTY}


def assistant(text: str, calls: Sequence[ToolCall] = ()) -> Message:
    if calls:
        return {"role": "assistant", "content": text, "tool_calls": [call.in_message() for call in calls]}
    return {"role": "assistant", "content": text if text.strip() else _EMPTY}


def turn_messages(reply: str, calls: Sequence[ToolCall], results: Sequence[str], then: str) -> list[Message]:
    """Returns a reply, the result of each of its calls, and the user's next message. After calls, that is optional."""
    answers = [{"role": "tool", "tool_call_id": call.id, "content": result} for call, result in zip(calls, results)]
    return [assistant(reply, calls), *answers, *([user(then)] if then.strip() or not calls else [])]


def with_fields(messages: list[Message], **fields: Any) -> list[Message]:
    """Returns the prompt with those of these request fields that are not empty."""
    given = {name: value for name, value in fields.items() if value}
    return [{**messages[0], **given}, *messages[1:]] if given else messages


def split_fields(messages: list[Message]) -> tuple[list[Message], dict[str, Any]]:
    """Returns a prompt's plain messages, and its request fields."""
    if not (fields := {name: messages[0][name] for name in _REQUEST_FIELDS if name in messages[0]}):
        return messages, {}
    return [{key: value for key, value in messages[0].items() if key not in fields}, *messages[1:]], fields


def text_of(message: Message) -> str:
    """Returns a message's content with its tools and calls, for estimates of its size."""
    extra = message.get("tools") or message.get("tool_calls")
    return message["content"] + to_json(extra).decode() if extra else message["content"]


def characters(messages: Sequence[Message]) -> int:
    return sum(len(text_of(message)) for message in messages)
