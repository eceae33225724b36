"""An index behind a queue: concurrent queries are searched together, and repeats come from a cache."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import islice

from cachetools import LRUCache

from abbel_cli.retrieval.base import MAX_QUERY_CHARACTERS, Hit, Index
from abbel_cli.util.errors import ServiceError, first_line

MAX_BATCH = 512
MAX_WAITING = 65_536
CACHED_HITS = 100_000
INLINE_PASSAGES = 200_000
"""A smaller index is searched on the event loop, which is quicker than a thread and keeps runs repeatable."""

Key = tuple[str, int]


class Searcher:
    def __init__(self, index: Index) -> None:
        self.index = index
        self.counts = {"queries": 0, "repeats": 0, "batches": 0}
        self._cache: LRUCache[Key, list[Hit]] = LRUCache(CACHED_HITS, lambda hits: max(len(hits), 1))
        self._waiting: dict[Key, list[asyncio.Future[list[Hit]]]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def search(
        self, queries: Sequence[str], topk: int, on_retry: Callable[[], None] | None = None
    ) -> list[list[Hit]]:
        if len(self._waiting) > MAX_WAITING:
            raise ServiceError("Too many queries are waiting; try again shortly.")
        answers = [self._ask((query[:MAX_QUERY_CHARACTERS].strip(), topk)) for query in queries]
        if self._waiting and (self._worker is None or self._worker.done()):
            self._worker = asyncio.create_task(self._work())
        return [await answers[0]] if len(answers) == 1 else list(await asyncio.gather(*answers))

    def _ask(self, key: Key) -> asyncio.Future[list[Hit]]:
        answer: asyncio.Future[list[Hit]] = asyncio.get_running_loop().create_future()
        self.counts["queries"] += 1
        self.counts["repeats"] += key in self._cache or key in self._waiting
        if key in self._cache:
            answer.set_result(self._cache[key])
        else:
            self._waiting.setdefault(key, []).append(answer)
        return answer

    async def _work(self) -> None:
        """Searches in batches. No query waits for company: a batch is whatever arrived during the last one."""
        while self._waiting:
            seen = 0
            while seen < len(self._waiting) < MAX_BATCH or not seen:
                seen = len(self._waiting)
                await asyncio.sleep(0)
            batch = list(islice(self._waiting, MAX_BATCH))
            self.counts["batches"] += 1
            try:
                found = await self._search([query for query, _ in batch], max(topk for _, topk in batch))
            except Exception as error:
                for answer in (answer for key in batch for answer in self._answers(key)):
                    answer.set_exception(ServiceError(f"The search failed: {first_line(error)}"))
                continue
            for key, hits in zip(batch, found):
                self._cache[key] = kept = hits[: key[1]]
                for answer in self._answers(key):
                    answer.set_result(kept)

    async def _search(self, queries: list[str], topk: int) -> list[list[Hit]]:
        if self.index.size <= INLINE_PASSAGES:
            return self.index.search(queries, topk)
        return await asyncio.to_thread(self.index.search, queries, topk)

    def _answers(self, key: Key) -> list[asyncio.Future[list[Hit]]]:
        return [answer for answer in self._waiting.pop(key) if not answer.cancelled()]
