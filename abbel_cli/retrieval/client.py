"""The client for any server that speaks Search-R1's protocol."""

import asyncio
import json
import random
from collections.abc import Callable, Sequence
from typing import Any, Self

import aiohttp

from abbel_cli.retrieval.base import MAX_QUERY_CHARACTERS, Hit
from abbel_cli.util.errors import ServiceError, UserError, first_line
from abbel_cli.util.urls import check_url, excerpt, read_key

ATTEMPTS = 8
BACKOFF_S = 0.5
"""It doubles with each attempt, so a server has 30 to 60 s to come back."""
_FAILURES = (aiohttp.ClientError, TimeoutError, ServiceError)


class RetrieverClient:
    """Use as an async context manager. The URL may end in /retrieve or not."""

    def __init__(self, url: str, key_env: str | None = None) -> None:
        check_url(url, "http://127.0.0.1:8013")
        self.url, self._token = url.rstrip("/").removesuffix("/retrieve"), read_key(key_env)

    async def __aenter__(self) -> Self:
        self._http = aiohttp.ClientSession(
            headers={"Authorization": f"Bearer {self._token}"} if self._token else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=300, sock_connect=10),
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._http.close()

    async def search(
        self, queries: Sequence[str], topk: int, on_retry: Callable[[], None] | None = None
    ) -> list[list[Hit]]:
        for attempt in range(ATTEMPTS):
            if attempt:
                await asyncio.sleep(BACKOFF_S * 2 ** (attempt - 1) * random.uniform(0.5, 1))
                if on_retry:
                    on_retry()
            try:
                return await self._search(queries, topk)
            except _FAILURES as error:
                cause = first_line(error)
        raise ServiceError(f"The retriever at {self.url} failed {ATTEMPTS} times, the last with: {cause}")

    async def search_once(self, query: str, topk: int) -> list[Hit]:
        """Searches without retries, since a first query's failure more likely means a wrong address than an outage."""
        try:
            return (await self._search([query], topk))[0]
        except _FAILURES as error:
            raise UserError(
                f"No retriever answers at {self.url} ({first_line(error)}); start one with `abbel retriever up`."
            ) from None

    async def health(self) -> dict[str, Any] | None:
        """Returns what one of abbel's own servers says of itself; None if nothing of the kind answers promptly."""
        try:
            async with asyncio.timeout(3):
                about = json.loads(await self._request("GET", "health", missing_is_outage=True))
        except (*_FAILURES, ValueError):
            return None
        return about if isinstance(about, dict) and "passages" in about else None

    async def _search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        # Scores are always asked for: Search-R1's own server fails without them.
        body = {"queries": [query[:MAX_QUERY_CHARACTERS] for query in queries], "topk": topk, "return_scores": True}
        text = await self._request("POST", "retrieve", body)
        try:
            found = [_hits(entries) for entries in json.loads(text)["result"]]
        except (ValueError, LookupError, TypeError, AttributeError):
            found = None
        if found is None or len(found) != len(queries):
            raise ServiceError(f"no passages in the reply: {excerpt(text, self._token)}")
        return found

    async def _request(self, verb: str, route: str, body: Any = None, missing_is_outage: bool = False) -> str:
        async with self._http.request(verb, f"{self.url}/{route}", json=body, allow_redirects=False) as response:
            status, text = response.status, await response.text("utf-8", errors="replace")
        if status == 200:
            return text
        said = f"HTTP {status}: {excerpt(text, self._token)}"
        if status in (408, 429) or status >= 500 or (missing_is_outage and status != 401):
            raise ServiceError(said)
        raise UserError(f"The retriever at {self.url} refused a request ({said}); check its address and token.")


def _hits(entries: list[dict[str, Any]]) -> list[Hit]:
    """Reads a server's hits. Search-R1's fills a short list by repeating a passage, and its BM25 ones have no id."""
    hits: dict[tuple[str, str], Hit] = {}
    for entry in entries:
        name, text = str(entry["document"].get("id", "")), entry["document"]["contents"]
        if not isinstance(text, str):
            raise TypeError(text)
        hits.setdefault((name, text), Hit({"id": name, "contents": text}, float(entry["score"])))
    return list(hits.values())
