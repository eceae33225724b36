"""Reading what an OpenAI-compatible server sends back: a completion, or a fault and what to do about it."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from abbel_cli.core.messages import Message, ToolCall, characters
from abbel_cli.core.records import Reply
from abbel_cli.util.hashing import derive_seed

_CHARACTERS_PER_TOKEN = 4
_OVERFLOW_SIGNS = (
    *("context length", "context_length", "context window", "context size"),
    *("maximum model length", "prompt is too long"),
)
_MODERATION_SIGNS = ("flagged", "moderation", "content_filter", "content_policy", "content management", "content risk")
_FAILED_FINISHES = ("error", "insufficient_system_resource", "abort", "network_error")


@dataclass(eq=False)
class RequestFailure(Exception):
    """A request that gave no completion."""

    said: str
    status: int | None = None
    """The HTTP status, or the code of an error inside HTTP 200. None if there was neither."""
    wait_s: float | None = None
    """How long the server asked us to wait."""
    code: str = ""
    billed: "Completion | None" = None
    """What the server generated, and charges for, before it failed."""

    @property
    def no_money(self) -> bool:
        """Whether the account is empty. A 402 that names a wait is only a limit on what may be in flight."""
        return "insufficient_quota" in self.code or (self.status == 402 and self.wait_s is None)

    @property
    def overflow(self) -> bool:
        return self.status in (400, 413) and any(sign in f"{self.code} {self.said}".lower() for sign in _OVERFLOW_SIGNS)

    @property
    def moderated(self) -> bool:
        """Whether this prompt was refused for its content."""
        return self.refused and any(sign in f"{self.code} {self.said}".lower() for sign in _MODERATION_SIGNS)

    @property
    def refused(self) -> bool:
        """Whether the server objects to this request, and may accept another."""
        return self.status in (400, 403, 413, 422, 451)

    @property
    def passing(self) -> bool:
        return not self.no_money and (self.status is None or self.status in (402, 408, 429) or self.status >= 500)

    @property
    def overloaded(self) -> bool:
        return self.status in (402, 429, 503)


class Completion(Reply):
    """All that a request bought."""

    reasoning: str | None = None
    """The text, or a summary of it. It is never counted where the server reports a number."""
    estimated: bool = False
    """The server reported no token counts."""

    def as_reply(self, **changes: Any) -> Reply:
        return Reply(**{**dict(self), **changes})


class _Wire(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class _Error(_Wire):
    code: int | str | None = None
    type: str | None = None
    message: Any = None
    metadata: Any = None


class _Part(_Wire):
    type: str | None = None
    text: str | None = None
    summary: Any = None


class _Function(_Wire):
    name: str = ""
    arguments: Any = None


class _ToolCall(_Wire):
    id: str | None = None
    function: _Function = _Function()

    def read(self, *seed: int) -> ToolCall:
        """Fills in what some servers leave out: an id, and arguments as text."""
        name, arguments = self.function.name, self.function.arguments or {}
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return ToolCall(self.id or f"{derive_seed(*seed, name, text):09x}"[-9:], name, text)


class _Message(_Wire):
    tool_calls: list[_ToolCall] | None = None
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[_Part] | None = None


class _Choice(_Wire):
    message: _Message = _Message()
    finish_reason: str | None = None
    error: _Error | str | None = None


class _Details(_Wire):
    reasoning_tokens: int | None = None


class _CostDetails(_Wire):
    upstream_inference_cost: float | None = None


class _Usage(_Wire):
    total_tokens: int | None = None
    is_byok: bool | None = None
    cost_details: _CostDetails | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _Details | None = None
    cost: float | None = None

    @property
    def billed(self) -> float | None:
        """The whole bill. With the user's own key, OpenRouter's `cost` is its fee alone."""
        upstream = self.cost_details.upstream_inference_cost if self.is_byok and self.cost_details else None
        return self.cost if upstream is None else (self.cost or 0) + upstream


class _Answer(_Wire):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: _Error | str | None = None


def read_completion(status: int, headers: Mapping[str, str], text: str, asked: list[Message]) -> Completion:
    """Raises a RequestFailure for anything else. What arrives with HTTP 200 may be a failure too."""
    answer = _Answer()
    with suppress(ValidationError):
        answer = _Answer.model_validate_json(text)
    choice = answer.choices[0] if answer.choices else _Choice()
    error = answer.error or choice.error
    completion = _completion(choice, answer.usage or _Usage(), asked)
    billed = completion if answer.usage else None
    if status != 200 or error:
        detail = error if isinstance(error, _Error) else _Error(message=error or text)
        inner = int(detail.code or 0) if str(detail.code).isdecimal() else None
        said = f"{detail.message or text} {detail.metadata or ''}"
        raise RequestFailure(
            said, inner if status == 200 else status, _wait_s(headers), f"{detail.code} {detail.type}", billed
        )
    empty = not (choice.finish_reason or completion.reply or completion.tool_calls or completion.reply_tokens)
    if empty or choice.finish_reason in _FAILED_FINISHES:
        raise RequestFailure(f"no completion in the reply: {text}", billed=billed)
    return completion


def _completion(choice: _Choice, usage: _Usage, asked: list[Message]) -> Completion:
    message = choice.message
    parts = [_Part(text=message.content)] if isinstance(message.content, str) else message.content or []
    reply = _joined([part for part in parts if part.type not in ("thinking", "reasoning")]) or message.refusal or ""
    thought = message.reasoning or message.reasoning_content or _joined(message.reasoning_details)
    calls = tuple(call.read(len(asked), n) for n, call in enumerate(message.tool_calls or []))
    written = len(reply + thought + "".join(map(str, calls)))
    prompt, total = usage.prompt_tokens, usage.completion_tokens
    if prompt is None:
        prompt = math.ceil(characters(asked) / _CHARACTERS_PER_TOKEN)
    if total is None:
        total = math.ceil(written / _CHARACTERS_PER_TOKEN)
    # Some servers count reasoning apart from the completion, or only in the total.
    apart = 0 if usage.prompt_tokens is None else max((usage.total_tokens or 0) - prompt - total, 0)
    reasoning = usage.completion_tokens_details.reasoning_tokens if usage.completion_tokens_details else None
    reasoning = reasoning or apart or round(total * len(thought) / max(written, 1))
    return Completion(
        reply=reply,
        tool_calls=calls,
        prompt_tokens=prompt,
        reply_tokens=total + (apart or (reasoning if reasoning > total else 0)),
        reasoning_tokens=reasoning,
        cut_off=choice.finish_reason in ("length", "content_filter"),
        cost=usage.billed,
        reasoning=thought or None,
        estimated=None in (usage.prompt_tokens, usage.completion_tokens),
    )


def _joined(parts: list[_Part] | None) -> str:
    return "".join(part.text or str(part.summary or "") for part in parts or [])


def _wait_s(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) / per_second)
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
