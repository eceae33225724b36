"""A model's chat template and tokenizer: the only place where text becomes tokens, or tokens text."""

import re
from pathlib import Path

from jinja2 import TemplateError
from transformers import AutoTokenizer, GenerationConfig

from abbel_cli.agent.records import Call, Message, Tokens
from abbel_cli.engines.base import Ruler
from abbel_cli.errors import UserError, first_line


class ChatFormat(Ruler):
    def __init__(self, folder: Path, name: str) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            raise UserError(f"The tokenizer of {name} does not load ({first_line(error)}); check its files.") from None
        if not self.tokenizer.chat_template:
            raise UserError(f"The model {name} has no chat template; use its instruction-tuned version.")
        self._size = len(self.tokenizer)
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(re.escape(token) for token in special if len(token) > 1) or "(?!)")
        try:
            probe = [{"role": "system", "content": "RULES"}, {"role": "user", "content": "x"}]
            self._takes_system = "RULES" in self._apply(probe)
        except TemplateError:
            self._takes_system = False
        self.end_of_turn = self._find_end_of_turn()
        self.stop_ids = frozenset({self.end_of_turn, self.tokenizer.eos_token_id, *_configured_ends(folder)} - {None})

    def render(self, messages: list[Message]) -> str:
        """The prompt as text. A control token spelled out inside a message stays text."""
        safe = [{**m, "content": self._special.sub(_defuse, m["content"])} for m in messages]
        if not self._takes_system and safe[0]["role"] == "system":
            safe[:2] = [{"role": "user", "content": f"{safe[0]['content']}\n\n{safe[1]['content']}"}]
        return self._apply(safe)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def decode(self, ids: list[int]) -> str:
        """Some output layers are larger than their vocabulary. A spare id that gets sampled has no text."""
        known = [token for token in ids if token < self._size]
        return self.tokenizer.decode(known, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def demonstration(self, messages: list[Message], reply: str) -> Tokens:
        """A scripted call as the tokens that a model would have sampled."""
        return Tokens(self.encode(self.render(messages)), [*self.encode(reply), self.end_of_turn], [])

    def count(self, text: str, call: Call) -> int:
        return len(self.encode(text))

    def count_in_prompt(self, text: str, call: Call) -> int:
        return len(self.encode(text))

    def clip(self, text: str, limit: int | None, call: Call) -> str:
        if limit is None or len(ids := self.encode(text)) <= limit:
            return text
        return self.decode(ids[:limit]).rstrip("\ufffd")

    def _apply(self, messages: list[Message], ask: bool = True) -> str:
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask)

    def _find_end_of_turn(self) -> int:
        """The control token that the template puts after a reply. It is not always the tokenizer's end token."""
        chat = self._apply([{"role": "user", "content": "x"}, {"role": "assistant", "content": "REPLY"}], ask=False)
        closing = self._special.match(chat.rpartition("REPLY")[2].lstrip())
        return self.tokenizer.convert_tokens_to_ids(closing[0]) if closing else self.tokenizer.eos_token_id


def _defuse(token: re.Match[str]) -> str:
    return f"{token[0][0]}\u200b{token[0][1:]}"


def _configured_ends(folder: Path) -> list[int]:
    """The end tokens are all that is taken from a generation config."""
    if not (folder / "generation_config.json").exists():
        return []
    ends = GenerationConfig.from_pretrained(folder).eos_token_id
    return ends if isinstance(ends, list) else [ends]
