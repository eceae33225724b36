"""The client for OpenAI-compatible servers: hosted agents, simulators, judges and parsers all use it."""

import asyncio
import json
import os
import random
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from abbel_cli.agent.records import Message, Reply
from abbel_cli.engines.base import Ruler, Sampling
from abbel_cli.errors import PromptTooLong, ServiceError, UserError, first_line

PROVIDER_KEYS = {"openrouter.ai": "OPENROUTER_API_KEY", "api.openai.com": "OPENAI_API_KEY"}
_OVERFLOW_SIGNS = ("context length", "context_length", "context window", "context size", "maximum model length")


class HttpEngine:
    """Use as an async context manager. It cannot be trained, since it returns no token ids."""

    ruler = Ruler()

    def __init__(
        self, base_url: str, model: str, key_env: str | None = None, attempts: int = 6, backoff_s: float = 0.5
    ) -> None:
        url = urlsplit(base_url)
        if url.scheme not in ("http", "https") or not url.hostname:
            raise UserError(f"{base_url!r} is not a URL; write it like http://localhost:8000/v1.")
        self.base_url, self.model, self.attempts, self.backoff_s = base_url.rstrip("/"), model, attempts, backoff_s
        self._host = url.hostname
        # A provider's key goes to that provider alone, unless the user names its variable.
        key_env = key_env or (PROVIDER_KEYS.get(url.hostname) if url.scheme == "https" else None)
        self._key = os.environ.get(key_env, "").strip() if key_env else ""
        if key_env and not self._key:
            raise UserError(f"{key_env} is not set; export it with your key for {url.hostname}.")

    async def __aenter__(self) -> "HttpEngine":
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=900, sock_connect=20),
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._http.close()

    async def generate(self, messages: list[Message], sampling: Sampling) -> Reply:
        limit = "max_completion_tokens" if self._host == "api.openai.com" else "max_tokens"
        body = {"model": self.model, "messages": messages, "temperature": sampling.temperature, "top_p": 1}
        body |= {"seed": sampling.seed % 2**31, **({limit: sampling.max_tokens} if sampling.max_tokens else {})}
        for attempt in range(self.attempts):
            try:
                return await self._post(body)
            except (aiohttp.ClientError, TimeoutError, ServiceError) as error:
                cause = first_line(error)
            if attempt + 1 < self.attempts:
                await asyncio.sleep(self.backoff_s * 2**attempt * random.uniform(0.5, 1))
        raise ServiceError(f"{self.base_url} failed {self.attempts} times, the last with: {cause}")

    async def _post(self, body: dict[str, Any]) -> Reply:
        async with self._http.post(f"{self.base_url}/chat/completions", json=body, allow_redirects=False) as response:
            status, text = response.status, await response.text(errors="replace")
        said = " ".join((text.replace(self._key, "[key]") if self._key else text).split())[:300]
        if status == 400 and any(sign in text.lower() for sign in _OVERFLOW_SIGNS):
            raise PromptTooLong
        if status in (408, 429) or status >= 500:
            raise ServiceError(f"HTTP {status}: {said}")
        if status != 200:
            raise UserError(
                f"{self.base_url} refused {self.model} with HTTP {status} ({said}); check the URL, model and key."
            )
        try:
            answer = json.loads(text)
            choice, usage = answer["choices"][0], answer.get("usage") or {}
            if answer.get("error") or choice.get("error") or choice.get("finish_reason") == "error":
                raise ServiceError(f"an error inside HTTP 200: {said}")
            return Reply(
                reply=choice["message"].get("content") or "",
                prompt_tokens=usage.get("prompt_tokens") or 0,
                reply_tokens=usage.get("completion_tokens") or 0,
                reasoning_tokens=(usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0,
                cut_off=choice.get("finish_reason") == "length",
                cost=usage.get("cost"),
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ServiceError(f"no completion in the reply: {said}") from None
