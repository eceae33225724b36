"""Reads tool calls in a model's own format, with transformers' response parser."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from abbel_cli.core.messages import ToolCall, ToolSchema

_TYPES = {"words": {"type": "string", "description": "Text."}, "count": {"type": "integer", "description": "Number."}}
TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "trial_tool",
        "description": "A trial.",
        "parameters": {"type": "object", "properties": _TYPES, "required": list(_TYPES)},
    },
}
TRIAL_CALLS = (
    ToolCall("a00000001", "trial_tool", json.dumps({"words": "75", "count": 3})),
    ToolCall("a00000002", "trial_tool", json.dumps({"words": 'a "b"\nc', "count": 4})),
)


@dataclass(frozen=True)
class CallParser:
    tokenizer: Any
    stop_ids: Collection[int]
    template: dict[str, Any]

    @classmethod
    def find(
        cls, tokenizer: Any, stop_ids: Collection[int], opening: str, reply: list[int], calls: Sequence[ToolCall]
    ) -> Self | None:
        """Returns the first known parser that reads these trial calls back from the chat template's own rendering."""
        wanted = [(call.name, json.loads(call.arguments)) for call in calls]
        for parser in (cls(tokenizer, stop_ids, template) for template in _response_templates(tokenizer)):
            with suppress(ValueError):
                _, text, found = parser.parse(opening, reply, [TRIAL_TOOL])
                if not text and [(name, json.loads(arguments)) for name, arguments in found] == wanted:
                    return parser
        return None

    def parse(
        self, opening: str, reply: list[int], tools: Sequence[ToolSchema]
    ) -> tuple[str, str, list[tuple[str, str]]]:
        """Returns the thought, the text, and each call's name and arguments. A malformed call is a ValueError."""
        try:
            message = self.tokenizer.parse_response(reply, self.template, prefix=opening, tools=list(tools))
            functions = [call.get("function", call) for call in message.get("tool_calls", [])]
            calls = [(one["name"], _as_json(one.get("arguments") or {})) for one in functions]
        except Exception as error:  # The library raises whatever its content parsers do.
            raise ValueError("a malformed tool call") from error
        if not all(name and isinstance(name, str) for name, _ in calls):
            raise ValueError("a tool call without a name")
        thought = message.get("reasoning_content") or message.get("thinking") or ""
        end = self.tokenizer.decode(reply[-1:]) if reply and reply[-1] in self.stop_ids else ""
        return thought, (message.get("content") or "").removesuffix(end).strip(), calls


def _as_json(arguments: Any) -> str:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return text.encode(errors="replace").decode()  # JSON can spell half of a surrogate pair.


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Yields the tokenizer's own response template, then TRL's."""
    if own := getattr(tokenizer, "response_template", None):
        yield own
    from trl import chat_template_utils

    yield from (one for one in vars(chat_template_utils).values() if isinstance(one, dict) and "fields" in one)
