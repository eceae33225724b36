"""A model's chat template and tokenizer: the only place where text becomes tokens, or tokens text."""

import hashlib
import json
import re
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from transformers import AutoTokenizer, GenerationConfig

from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.messages import Message, ToolSchema, assistant, split_fields
from abbel_cli.core.records import Call, Tokens
from abbel_cli.core.replies import KNOWN_MARKERS, THINK, SplitReply, split_reply
from abbel_cli.core.settings import TEMPLATE_DATE
from abbel_cli.engines.template import ChatTemplate, with_parsed_arguments
from abbel_cli.engines.tool_calls import TRIAL_CALLS, TRIAL_TOOL, CallParser
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.hashing import file_hashes

_BREAK = "\u200b"
"""Put inside a control token's text, it makes the tokenizer read plain text."""
_SPELLED = "\U0010fffd"
"""Put inside a marker that a reply spelled out, until the reply has been split."""
_TOKENIZER_FILES = ("*token*", "*.jinja", "vocab*", "merges*", "config.json", "generation_config.json")
_EMPTY_THOUGHT = THINK.open + THINK.close


class ChatFormat(TokenCounter):
    def __init__(self, folder: Path, name: str, today: date = TEMPLATE_DATE, adapter: Path | None = None) -> None:
        """Loads the tokenizer of the model in `folder`, or that of its `adapter` if that was saved with one."""
        own = adapter if adapter and (adapter / "tokenizer_config.json").exists() else folder
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(own, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"The tokenizer of {name} does not load ({first_line(error)}); check its files.") from None
        self.name, self.template = name, ChatTemplate(self.tokenizer, name, today)
        self._size, self._embeddings = len(self.tokenizer), _embedding_rows(folder)
        self._classify_tokens()
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = frozenset({self.end_of_turn, self.tokenizer.eos_token_id, *_configured_ends(folder)} - {None})
        self._variants: dict[str, ChatFormat] = {}

    def for_prompt(self, messages: list[Message]) -> "ChatFormat":
        """Returns the format under the prompt's template arguments, which decide whether it opens a thought."""
        if (arguments := messages[0].get("chat_template_kwargs", {})) == self.template.arguments:
            return self
        if (key := json.dumps(arguments, sort_keys=True, default=str)) not in self._variants:
            variant = copy(self)
            variant.template = ChatTemplate(self.tokenizer, self.name, self.template.today, arguments)
            variant._classify_tokens()
            self._variants[key] = variant
        return self._variants[key]

    @property
    def takes_tools(self) -> bool:
        return self._call_parser is not None

    @cached_property
    def _call_parser(self) -> CallParser | None:
        for calls in (TRIAL_CALLS, TRIAL_CALLS[:1]):  # Some formats hold one call at most.
            reply = self._written_calls(assistant("", calls))
            if reply and (parser := CallParser.find(self.tokenizer, self.stop_ids, self._opening, reply, calls)):
                return parser
        return None

    @property
    def _opening(self) -> str:
        """The part of a reply that its prompt has written."""
        return self.template.markers.open if self.template.markers and self.template.opens_thought else ""

    def _written_calls(self, reply: Message) -> list[int]:
        ids = self.encode(self.template.written_calls(self._safe(reply), TRIAL_TOOL))
        return ids[: next((n + 1 for n, token in enumerate(ids) if token in self.stop_ids), None)]

    def read_calls(self, ids: list[int], tools: Sequence[ToolSchema]) -> tuple[SplitReply, list[tuple[str, str]]]:
        """Returns a reply without its tool calls, and their names and arguments. A malformed one is a ValueError."""
        assert self._call_parser
        split = self.read_reply(ids[:-1] if ids[-1] in self.stop_ids else ids)
        if split.text == split.answer or split.unclosed:  # In some formats, a call is what ends the thought.
            thought, text, calls = self._call_parser.parse(self._opening, ids, tools)
            calls = [] if split.unclosed and not thought else calls
        else:
            closed = split.text.count(THINK.close)
            start = bisect_left(range(len(ids)), closed, key=lambda n: self.read_reply(ids[:n]).text.count(THINK.close))
            thought = split.text.rpartition(THINK.close)[0].replace(THINK.open, "", 1).strip()
            _, text, calls = self._call_parser.parse("", ids[start:], tools)
        if not calls:
            return split, []
        return SplitReply(f"{THINK.open}{thought}{THINK.close}{text}" if thought else text, text), calls

    def _classify_tokens(self) -> None:
        """Finds the control tokens, which users' text must not produce, and those that a reply's text leaves out."""
        added = {token.content: number for number, token in self.tokenizer.added_tokens_decoder.items()}
        special = {token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special}
        native = [self.template.markers] if self.template.markers else []
        self._markers = tuple(dict.fromkeys([*native, *KNOWN_MARKERS]))
        used = [pair for pair in self._markers if pair in native or pair.close in added or pair.open in added]
        marking = "".join([self.template.before_answer, *(pair.open + pair.close for pair in used)])
        # A pair such as <answer> and </answer> is meant to be written and read, even where its tokens are special.
        tags = {text for text in added if {f"<{text.strip('</>')}>", f"</{text.strip('</>')}>"} <= added.keys()}
        tags -= {self.tokenizer.bos_token, self.tokenizer.eos_token}
        markup = {text for text in added if text.startswith(("<", "[", "◁")) and text in self.template.source + marking}
        self._control = _any_of((special - tags) | markup)
        self._hidden = _any_of(special - tags - {THINK.open, THINK.close})
        self._marker_ids = {added[text]: text for text in markup | special if text in marking}
        self._skipped_ids = {added[text] for text in special - tags} - self._marker_ids.keys()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the template and the vocabulary."""
        content = json.dumps([self.template.source, sorted(self.tokenizer.get_vocab().items())])
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    def as_text(self, text: str) -> str:
        """Breaks up each control token in the text. An empty <think></think>, which prompts mention, is left alone."""
        parts = (
            self._control.sub(lambda token: _broken(token[0], _BREAK), part) for part in text.split(_EMPTY_THOUGHT)
        )
        return _EMPTY_THOUGHT.join(parts)

    def _as_reply(self, text: str) -> str:
        """Does what `as_text` does, but keeps the markers of the thought that a reply starts with."""
        thought, closed, answer = text.partition(THINK.close)
        if not (closed and thought.lstrip().startswith(THINK.open)):
            return self.as_text(text)
        return THINK.open.join(map(self.as_text, thought.split(THINK.open, 1))) + closed + self.as_text(answer)

    def render(self, messages: list[Message]) -> str:
        """Returns the prompt as text. A control token spelled out inside a message stays text."""
        chat, (plain, fields) = self.for_prompt(messages), split_fields(messages)
        if "tools" in fields and not self.takes_tools:
            raise UserError(f"{self.name} has no format for tool calls that abbel can read; use a model that has one.")
        return chat.template.render([chat._safe(message) for message in plain], chat._all_text(fields.get("tools", [])))

    def _safe(self, message: Message) -> Message:
        content = (self._as_reply if message["role"] == "assistant" else self.as_text)(message["content"])
        if len(message) > 2:
            message = self._all_text(with_parsed_arguments(message) if "tool_calls" in message else message)
        return {**message, "content": content}

    def _all_text(self, value: Any) -> Any:
        """Does what `as_text` does, to every string in a JSON value."""
        if isinstance(value, dict):
            return {self.as_text(key): self._all_text(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._all_text(item) for item in value]
        return self.as_text(value.encode(errors="replace").decode()) if isinstance(value, str) else value

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        ids = self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        if self._embeddings and self._size > self._embeddings <= max(ids, default=0):
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise UserError(f"{self.name} has no embedding for its tokenizer's token {token!r}; resize its embeddings.")
        return ids

    def decode(self, ids: list[int]) -> str:
        """Returns the text of the ids. Some output layers are larger than the vocabulary; a spare id has no text."""
        shown = [token for token in ids if token < self._size and token not in self._skipped_ids]
        return self.tokenizer.decode(shown, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def read_reply(self, ids: list[int]) -> SplitReply:
        """Splits sampled tokens into thought and answer. A marker that has a token counts only as that token."""
        text = self.decode(ids)
        if any(text.count(marker) > ids.count(number) for number, marker in self._marker_ids.items()):
            text = "".join(self._decode_run(list(run)) for _, run in groupby(ids, self._marker_ids.__contains__))
        if (header := self.template.before_answer) and text.lstrip().startswith(header):
            text = text.lstrip().removeprefix(header)
        split = split_reply(text, self._markers, self.template.markers if self.template.opens_thought else None)
        whole, answer = (self._visible(part) for part in (split.text, split.answer))
        if THINK.open in answer:  # It was spelled out, and is a thought all the same.
            answer = split_reply(answer, [THINK]).answer
        return replace(split, text=whole, answer=answer)

    def _decode_run(self, ids: list[int]) -> str:
        text = self.decode(ids)
        for marker in () if ids[0] in self._marker_ids else self._marker_ids.values():
            text = text.replace(marker, _broken(marker, _SPELLED))
        return text

    def _visible(self, text: str) -> str:
        return (self._hidden.sub("", text) if self._marker_ids else text).replace(_SPELLED, "")

    def demonstration(self, call: Call) -> Tokens:
        """Returns a scripted or stored call as the tokens that this model would have sampled."""
        if call.tool_calls:
            ids = self.for_prompt(call.messages)._written_calls(assistant(call.reply, call.tool_calls))
            return Tokens(self.encode(self.render(call.messages)), ids, [])
        template = self.for_prompt(call.messages).template
        markers = template.markers or THINK
        thought, closed, answer = call.reply.partition(THINK.close)
        if closed and call.answer != call.reply:
            opening = "" if template.opens_thought else markers.open
            reply = opening + self.as_text(thought.replace(THINK.open, "", 1)) + markers.close + self.as_text(answer)
        else:
            reply = (markers.close if template.opens_thought else template.before_answer) + self.as_text(call.reply)
        return Tokens(self.encode(self.render(call.messages)), [*self.encode(reply), self.end_of_turn], [])

    def count(self, text: str, call: Call) -> int:
        return len(self.encode(text))

    def count_in_prompt(self, text: str, call: Call) -> int:
        return len(self.encode(text))

    def count_messages(self, messages: list[Message], call: Call | None) -> int:
        return len(self.encode(self.render(messages)))

    def clip(self, text: str, limit: int | None, call: Call) -> str:
        if limit is None or len(ids := self.encode(self.as_text(text))) <= limit:
            return text
        return self.decode(ids[:limit]).rstrip("\ufffd")

    def _find_end_of_turn(self) -> int:
        """Returns the control token that the template puts after a reply, unless it also stands after a thought."""
        rest = self.template.after_answer.lstrip()
        while closing := self._control.match(rest):
            if closing[0] not in self._marker_ids.values():
                return self.tokenizer.convert_tokens_to_ids(closing[0])
            rest = rest[closing.end() :].lstrip()
        return self.tokenizer.eos_token_id


_loaded: WeakValueDictionary[Hashable, ChatFormat] = WeakValueDictionary()


def load_chat(folder: Path, name: str, today: date = TEMPLATE_DATE, adapter: Path | None = None) -> ChatFormat:
    """Returns a ChatFormat. Checkpoints with equal tokenizer files share one, for as long as it is in use."""
    places = [folder, *([adapter] if adapter else [])]
    files = [file for place in places for pattern in _TOKENIZER_FILES for file in sorted(place.glob(pattern))]
    key = (today, *file_hashes(files).values())
    _loaded[key] = chat = _loaded.get(key) or ChatFormat(folder, name, today, adapter)
    return chat


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _broken(token: str, by: str) -> str:
    return token[0] + by + token[1:]


def _embedding_rows(folder: Path) -> int | None:
    config = json.loads(file.read_bytes()) if (file := folder / "config.json").exists() else {}
    return (config.get("text_config") or config).get("vocab_size")


def _configured_ends(folder: Path) -> list[int]:
    """Returns the end tokens, which are all that is taken from a generation config."""
    if not (folder / "generation_config.json").exists():
        return []
    ends = GenerationConfig.from_pretrained(folder).eos_token_id
    return ends if isinstance(ends, list) else [ends]
