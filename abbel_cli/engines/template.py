"""A chat template, and what a few trial conversations show of it."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import Any

from jinja2 import TemplateError

from abbel_cli.core.messages import Message, ToolSchema
from abbel_cli.core.replies import KNOWN_MARKERS, THINK, Markers
from abbel_cli.core.settings import THINKING_SWITCHES
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.sequences import common_prefix

_ASKED, _THOUGHT, _ANSWER = "QUESTION", "PONDERING", "RESULT"
_QUESTION = {"role": "user", "content": _ASKED}
_READS_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    """Renders conversations as text. A template that reads the clock is always given the date `today`."""

    def __init__(self, tokenizer: Any, name: str, today: date, arguments: Mapping[str, Any] = {}) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The model {name} has no chat template; use its instruction-tuned version.")
        self.tokenizer, self.name, self.today, self.arguments = tokenizer, name, today, arguments
        self.source: str = tokenizer.get_chat_template()
        self._dated = _READS_CLOCK.sub(lambda call: json.dumps(today.strftime(call[2])), self.source)
        self._in_parts = False
        self._in_parts = _ASKED not in self._try([_QUESTION])  # Some vision models' templates skip plain strings.
        if _ASKED not in self.render([_QUESTION]):
            raise UserError(f"The chat template of {name} leaves out the user's text; use another model.")
        self._takes_system = "RULES" in self._try([{"role": "system", "content": "RULES"}, _QUESTION])
        header = self._try([_QUESTION]).rpartition(_ASKED)[2]
        before, _, self.after_answer = self._reply({}).rpartition(_ANSWER)
        self.markers = self._find_markers(header)
        """How it marks a thought, if it knows of any."""
        self.opens_thought = bool(self.markers and header.rstrip().endswith(self.markers.open))
        self.before_answer = before.removeprefix(header).strip() if before.startswith(header) else ""
        """What a reply without a thought starts with, such as the name of a channel."""
        if self.markers and self.markers.close in self.before_answer:
            self.before_answer = ""
        self._check_arguments()

    def _check_arguments(self) -> None:
        read = {name for name in self.arguments if re.search(rf"(?<![.'\"])\b{re.escape(name)}\b", self.source)}
        if unread := self.arguments.keys() - read - set(THINKING_SWITCHES):
            raise UserError(f"The chat template of {self.name} has no argument {min(unread)}; drop it.")
        wanted = self.arguments.get(THINKING_SWITCHES[0])
        if wanted and read.isdisjoint(THINKING_SWITCHES) and not self.opens_thought:
            raise UserError(f"The chat template of {self.name} has no switch for thinking; drop --thinking.")
        if wanted is False and self.opens_thought:
            raise UserError(f"The chat template of {self.name} always opens a thought; drop --no-thinking.")

    def written_calls(self, reply: Message, tool: ToolSchema) -> str:
        """Returns a reply with calls as the model would write it; nothing if the template does not take tools."""
        prompt = self._try([_QUESTION], True, [tool])
        whole = self._try([_QUESTION, self._with_native_thought(reply)], False, [tool])
        if tool["function"]["name"] not in prompt or _ASKED not in whole:
            return ""
        header, after = prompt.partition(_ASKED)[2], whole.partition(_ASKED)[2]
        shared = common_prefix(header, after)
        if shared == len(header) or not (self.markers and self.markers.open in header):
            return after[shared:]
        # The header begins a thought, which the template leaves out of a finished reply, or writes otherwise.
        rest = after[min(shared, header.rindex(self.markers.open)) :].rpartition(self.markers.close)[2]
        return self.markers.close + rest if self.opens_thought else rest

    def render(self, messages: list[Message], tools: Sequence[ToolSchema] = ()) -> str:
        """Returns the prompt that asks for the assistant's next message."""
        if messages[0]["role"] == "system" and not self._takes_system:
            messages = [{"role": "user", "content": "\n\n".join(m["content"] for m in messages[:2])}, *messages[2:]]
        messages = [self._with_native_thought(message) for message in messages]
        with suppress(TemplateError):
            return self._apply(messages, True, tools)
        try:
            return self._apply(_without_user_after_tool(messages), True, tools)
        except TemplateError as error:
            problem = first_line(error).rstrip(".")
            raise UserError(f"The chat template of {self.name} refuses a prompt ({problem}); use another.") from None

    def _with_native_thought(self, message: Message) -> Message:
        """Moves a stored reply's thought to where a template with other markers than <think> looks for it."""
        if message["role"] != "assistant" or self.markers in (None, THINK):
            return message
        thought, closed, answer = message["content"].partition(THINK.close)
        if not (closed and (answer.strip() or "tool_calls" in message) and thought.startswith(THINK.open)):
            return message
        return {**message, "content": answer, **dict.fromkeys(_THOUGHT_FIELDS, thought.removeprefix(THINK.open))}

    def _apply(self, messages: list[Message], ask: bool, tools: Sequence[ToolSchema] = ()) -> str:
        conversation = messages
        if self._in_parts:
            conversation = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in conversation]
        return self.tokenizer.apply_chat_template(
            conversation,
            tools=list(tools) or None,
            chat_template=self._dated,
            tokenize=False,
            add_generation_prompt=ask,
            **self.arguments,
        )

    def _try(self, messages: list[Message], ask: bool = True, tools: Sequence[ToolSchema] = ()) -> str:
        try:
            return self._apply(messages, ask, tools)
        except (TemplateError, TypeError):
            return ""

    def _reply(self, fields: Message) -> str:
        """Returns all that follows the question once it is answered."""
        return self._try([_QUESTION, {"role": "assistant", "content": _ANSWER, **fields}], False).rpartition(_ASKED)[2]

    def _find_markers(self, header: str) -> Markers | None:
        before, shown, rest = self._reply(dict.fromkeys(_THOUGHT_FIELDS, _THOUGHT)).partition(_THOUGHT)
        close = rest.partition(_ANSWER)[0].strip()
        if not (shown and close):
            return next((pair for pair in KNOWN_MARKERS if pair.open in header or pair.close in self.source), None)
        if known := next((pair for pair in KNOWN_MARKERS if pair.close == close), None):
            return known
        # Where the header itself opens the thought, its last word is the marker.
        return Markers(before[common_prefix(header, before) :].strip() or before.split()[-1], close)


def with_parsed_arguments(message: Message) -> Message:
    """Templates take a call's arguments as a mapping, where OpenAI's protocol has JSON text."""
    calls = []
    for call in message["tool_calls"]:
        arguments = text = call["function"]["arguments"]
        with suppress(ValueError, RecursionError):
            arguments = json.loads(text or "{}")
        arguments = arguments if isinstance(arguments, dict) else {"arguments": text}
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _without_user_after_tool(messages: list[Message]) -> list[Message]:
    """Joins each such message to the result before it, for templates that insist on alternating roles."""
    joined: list[Message] = []
    for message in messages:
        if message["role"] == "user" and joined and joined[-1]["role"] == "tool":
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined
