"""A chat template, and what a few trial conversations show of it."""

import json
import re
from datetime import date
from typing import Any

from jinja2 import TemplateError

from abbel_cli.core.records import Message
from abbel_cli.core.replies import KNOWN_MARKERS, THINK, Markers
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.sequences import common_prefix

_ASKED, _THOUGHT, _ANSWER = "QUESTION", "PONDERING", "RESULT"
_QUESTION = {"role": "user", "content": _ASKED}
_READS_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


class ChatTemplate:
    """Renders conversations as text. A template that reads the clock is always given the date `today`."""

    def __init__(self, tokenizer: Any, name: str, today: date) -> None:
        if not tokenizer.chat_template:
            raise UserError(f"The model {name} has no chat template; use its instruction-tuned version.")
        self.tokenizer, self.name = tokenizer, name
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

    def render(self, messages: list[Message]) -> str:
        """Returns the prompt that asks for the assistant's next message."""
        if messages[0]["role"] == "system" and not self._takes_system:
            messages = [{"role": "user", "content": "\n\n".join(m["content"] for m in messages[:2])}, *messages[2:]]
        try:
            return self._apply([self._with_native_thought(message) for message in messages], True)
        except TemplateError as error:
            problem = first_line(error).rstrip(".")
            raise UserError(f"The chat template of {self.name} refuses a prompt ({problem}); use another.") from None

    def _with_native_thought(self, message: Message) -> Message:
        """Moves a stored reply's thought to where a template with other markers than <think> looks for it."""
        if message["role"] != "assistant" or self.markers in (None, THINK):
            return message
        thought, closed, answer = message["content"].partition(THINK.close)
        if not (closed and answer.strip() and thought.startswith(THINK.open)):
            return message
        return {**message, "content": answer, **dict.fromkeys(_THOUGHT_FIELDS, thought.removeprefix(THINK.open))}

    def _apply(self, messages: list[Message], ask: bool) -> str:
        conversation: list[Any] = messages
        if self._in_parts:
            conversation = [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in messages]
        return self.tokenizer.apply_chat_template(
            conversation, chat_template=self._dated, tokenize=False, add_generation_prompt=ask
        )

    def _try(self, messages: list[Message], ask: bool = True) -> str:
        try:
            return self._apply(messages, ask)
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
