"""The engine interface: messages in, text and token counts out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from abbel_cli.core.messages import characters
from abbel_cli.core.records import Call, Message, Reply
from abbel_cli.core.settings import PlaySettings


@dataclass(frozen=True)
class Sampling:
    """All that shapes a reply. A model's own generation config never does."""

    seed: int
    temperature: float = 1.0
    max_tokens: int | None = 512
    max_prompt_tokens: int | None = None
    reasoning_budget: int | None = None
    stop: tuple[str, ...] = ()
    """The reply ends before the first of these texts."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further fields of a request to a server, such as `tool_choice`. Local engines have none."""

    @classmethod
    def of(cls, settings: PlaySettings, seed: int) -> "Sampling":
        limit = settings.max_prompt_tokens if settings.is_served else settings.prompt_limit
        return cls(seed, settings.temperature, settings.max_reply_tokens, limit, settings.reasoning_budget)


class TokenCounter:
    """Measures text in tokens. Without a tokenizer, it goes by a nearby call's characters per token."""

    @property
    def takes_tools(self) -> bool:
        """Whether the model can be given tools in its own format, and its calls can be read."""
        return False

    def count(self, text: str, call: Call) -> int:
        """Returns the tokens of a part of the call's reply."""
        return round(len(text) * (call.reply_tokens - call.reasoning_tokens) / max(len(call.reply), 1))

    def count_in_prompt(self, text: str, call: Call) -> int:
        return round(len(text) * _density(call))

    def count_messages(self, messages: list[Message], call: Call | None) -> int:
        """Returns a prompt's tokens: the latest call's, and an estimate for the difference that errs high."""
        if call is None or not call.prompt_tokens:
            return characters(messages) // 3
        return call.prompt_tokens + round((characters(messages) - 0.95 * characters(call.messages)) * _density(call))

    def clip(self, text: str, limit: int | None, call: Call) -> str:
        """Returns the start of the text, up to `limit` tokens."""
        return text if limit is None else text[: int(limit / (_density(call) or 0.25))]


def _density(call: Call) -> float:
    return call.prompt_tokens / max(characters(call.messages), 1)


class Engine(Protocol):
    @property
    def counter(self) -> TokenCounter: ...

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        """Raises PromptTooLong, or ServiceError when a server stays down."""
        ...
