"""Where a model is served: its URL, the key that may go there, and the dialect that is spoken there."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from abbel_cli.errors import UserError
from abbel_cli.secrets import declare_secret, variable_in

OPENROUTER, OPENAI = "openrouter.ai", "api.openai.com"
OPENROUTER_URL = f"https://{OPENROUTER}/api/v1"
PROVIDER_KEYS = {OPENROUTER: "OPENROUTER_API_KEY", OPENAI: "OPENAI_API_KEY"}
_LOGIN = re.compile(r"^(\w+://)?+([^/]*|[^/]*:.*)@")
_SECRET_IN_QUERY = re.compile(r"[?&#][\w-]*(key|token|secret|sig|pass|auth|code)[\w-]*=", re.IGNORECASE)


def refuse_secrets(settings: Mapping[str, Any]) -> None:
    """Settings are stored and shown, so an address must hold no secret. The messages repeat no value."""
    for name, value in settings.items():
        flag = f"--{str(name).replace('_', '-')}"
        if flag.endswith("-url") and (_LOGIN.search(str(value)) or _SECRET_IN_QUERY.search(str(value))):
            raise UserError(
                f"{flag} holds a password or a key, which would be saved with the results; "
                "give the plain URL, and keep the key in an environment variable."
            )
        if flag.endswith("-key-env") and value and not str(value).isidentifier():
            raise UserError(f"{flag} takes the name of an environment variable, not the key; export the key first.")
        if flag.endswith("-key-env") and value:
            declare_secret(str(value))
        elif variable := variable_in(str(value)):
            raise UserError(
                f"{flag} holds the value of {variable}, which would be saved with the results; "
                "have your code read the variable itself."
            )


def provider_of(url: str) -> str | None:
    """The host, if it is one whose key and dialect abbel knows."""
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
        """A provider gets its own key, and no other server does. Those get the key in `key_env`, or none."""
        refuse_secrets({"base_url": url, "api_key_env": key_env})
        if set(url) & set("?#"):
            raise UserError("A server's URL cannot have a query; write it like http://localhost:8000/v1.")
        if not _is_url(url):
            raise UserError(f"{url!r} is not a URL; write it like http://localhost:8000/v1.")
        url, provider = url.rstrip("/").removesuffix("/chat/completions"), provider_of(url)
        key_env = key_env or PROVIDER_KEYS.get(provider or "")
        for host, variable in PROVIDER_KEYS.items():
            if key_env == variable and provider != host:
                raise UserError(f"{variable} goes only to https://{host}; put the key for {url} in another variable.")
        key = os.environ.get(key_env, "").strip() if key_env else ""
        if key_env and not key:
            raise UserError(f"{key_env} is not set; export it with your key for {url}.")
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"{key_env} holds a line break or another character that no key has; export it again.")
        return cls(url, key)

    @property
    def headers(self) -> dict[str, str]:
        """A value with a scheme of its own, such as `Basic …`, is sent as it is."""
        return {"Authorization": self.key if " " in self.key else f"Bearer {self.key}"} if self.key else {}

    def options(self, max_tokens: int | None, effort: str | None) -> dict[str, Any]:
        """The fields of a request whose names differ between servers."""
        provider, options = provider_of(self.url), dict[str, Any]()
        if max_tokens:
            options["max_completion_tokens" if provider == OPENAI else "max_tokens"] = max_tokens
        if effort:
            options |= {"reasoning": {"effort": effort}} if provider == OPENROUTER else {"reasoning_effort": effort}
        return options

    def quote(self, text: str) -> str:
        """A server's words, fit for a message: short, printable and without the key."""
        text = text.replace(self.key.split()[-1], "[key]") if self.key else text
        return "".join(filter(str.isprintable, " ".join(text.split())[:300]))


def _is_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
