"""A server of models: its URL, the key that may go there, and the parameters that it accepts."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from abbel_cli.util.errors import UserError
from abbel_cli.util.urls import check_url, read_key, refuse_secrets

OPENROUTER, OPENAI = "openrouter.ai", "api.openai.com"
OPENROUTER_URL = f"https://{OPENROUTER}/api/v1"
PROVIDER_KEYS = {OPENROUTER: "OPENROUTER_API_KEY", OPENAI: "OPENAI_API_KEY"}


def provider_of(url: str) -> str | None:
    """Returns the host, if it is one whose key and dialect abbel knows."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "https" and parts.hostname in PROVIDER_KEYS:
            return parts.hostname
    return None


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str = field(default="", repr=False)

    @classmethod
    def at(cls, url: str, key_env: str | None = None) -> "Endpoint":
        """Checks the URL and finds its key: a provider's own, which no other server gets, or that in `key_env`."""
        refuse_secrets({"base_url": url, "api_key_env": key_env})
        check_url(url, "http://localhost:8000/v1")
        url, provider = url.rstrip("/").removesuffix("/chat/completions"), provider_of(url)
        key_env = key_env or PROVIDER_KEYS.get(provider or "")
        for host, variable in PROVIDER_KEYS.items():
            if key_env == variable and provider != host:
                raise UserError(f"{variable} goes only to https://{host}; put the key for {url} in another variable.")
        return cls(url, read_key(key_env))

    @property
    def headers(self) -> dict[str, str]:
        """The key as a header. A value with a scheme of its own, such as `Basic …`, is sent as it is."""
        return {"Authorization": self.key if " " in self.key else f"Bearer {self.key}"} if self.key else {}

    def options(self, max_tokens: int | None, effort: str | None) -> dict[str, Any]:
        """Returns the fields of a request whose names differ between servers."""
        provider, options = provider_of(self.url), dict[str, Any]()
        if max_tokens:
            options["max_completion_tokens" if provider == OPENAI else "max_tokens"] = max_tokens
        if effort:
            options |= {"reasoning": {"effort": effort}} if provider == OPENROUTER else {"reasoning_effort": effort}
        return options


NEUTRAL = {"top_k": -1, "min_p": 0, "repetition_penalty": 1}
"""Self-hosted servers apply the model's own values of these unless a request overrides them."""
_DROPPABLE = (*NEUTRAL, "top_p", "seed", "reasoning_effort", "reasoning", "temperature")
"""A complaint that names several costs the first."""
_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_UNKNOWN = re.compile(r"unsupported|not supported|unknown|unrecogni|unexpected|not permitted|instead", re.IGNORECASE)


class AcceptedParameters:
    def __init__(self) -> None:
        self._replaced: dict[str, str | None] = {}

    def adapt(self, parameters: dict[str, Any]) -> dict[str, Any]:
        """Returns the parameters without those that were rejected, or under their other names."""
        return {new: value for name, value in parameters.items() if (new := self._replaced.get(name, name))}

    def learn(self, sent: dict[str, Any], complaint: str) -> str | None:
        """Drops or renames what a refusal names. Returns the change in words, or None if it names nothing."""
        named = [name for name in (*_DROPPABLE, *_OTHER_NAME) if name in sent and re.search(rf"\b{name}\b", complaint)]
        if not named:
            return None
        if (name := named[0]) in NEUTRAL:
            return self.drop_neutral(sent)
        if name in _DROPPABLE:
            self._replaced[name] = None
            return f"rejects {name}, so it is left to the server"
        if _UNKNOWN.search(complaint) and name not in self._replaced.values():  # A limit is never dropped.
            self._replaced[name] = _OTHER_NAME[name]
            return f"rejects {name}, so it is sent as {_OTHER_NAME[name]}"
        return None

    def drop_neutral(self, sent: dict[str, Any]) -> str | None:
        """Keeps to OpenAI's own parameters from now on. Returns the change in words, if it is one."""
        if not NEUTRAL.keys() & sent.keys():
            return None
        self._replaced |= dict.fromkeys(NEUTRAL)
        return f"rejects {', '.join(NEUTRAL)}, so they are left to the server"
