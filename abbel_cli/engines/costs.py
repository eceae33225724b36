"""Paid replies: what they have cost, the cap on that, and the cache that keeps them from being bought twice."""

import asyncio
import hashlib
import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import BaseModel, ValidationError

from abbel_cli.core.records import Reply
from abbel_cli.engines.completions import Completion
from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.files import complete_lines
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

Bought = TypeVar("Bought")
_PRICE = re.compile(r"(.+)=(\d+\.?\d*|\.\d+)/(\d+\.?\d*|\.\d+)")


@dataclass
class Usage:
    """One model's replies, added up."""

    replies: int = 0
    tokens: int = 0
    reported_cost: float = 0.0
    priced_tokens: int = 0
    """Those of the replies whose cost is known."""
    dearest: float = 0.0

    @property
    def cost(self) -> float:
        """The sum, in which a reply whose cost is missing counts at the rate of the others."""
        return self.reported_cost * (self.tokens / self.priced_tokens if self.priced_tokens else 1)


class CostTracker:
    """Every request goes out through `pay`, whoever makes it: an agent, a simulator or a judge."""

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self.limit: float | None = None
        self.usage: dict[str, Usage] = defaultdict(Usage)
        self._prices: dict[str, tuple[float, float]] = {}
        self._in_flight: dict[asyncio.Task[Any], str] = {}
        self._landed = asyncio.Event()

    def set_terms(self, limit: float | None, prices: Sequence[str]) -> None:
        self.limit = limit
        for price in prices:
            if not (parts := _PRICE.fullmatch(price.strip())):
                raise UserError(f"--prices cannot be {price!r}; write it like gpt-4o-mini=0.15/0.6.")
            self._prices[parts[1]] = float(parts[2]), float(parts[3])

    @property
    def cost(self) -> float:
        return sum(usage.cost for usage in self.usage.values())

    def cost_of(self, model: str, reply: Reply) -> float | None:
        if reply.cost is not None or model not in self._prices:
            return reply.cost
        prompt_price, reply_price = self._prices[model]
        return (reply.prompt_tokens * prompt_price + reply.reply_tokens * reply_price) / 1e6

    def count(self, model: str, reply: Reply) -> None:
        usage, tokens = self.usage[model], max(reply.prompt_tokens + reply.reply_tokens, 1)
        usage.replies += 1
        usage.tokens += tokens
        if (cost := self.cost_of(model, reply)) is not None:
            usage.reported_cost += cost
            usage.priced_tokens += tokens
            usage.dearest = max(usage.dearest, cost)

    def totals(self) -> dict[str, float]:
        """Returns the replies, their tokens and, if any reply has one, their cost."""
        models = self.usage.values()
        totals = {"replies": sum(one.replies for one in models), "tokens": sum(one.tokens for one in models)}
        return {**totals, **({"cost": self.cost} if any(one.priced_tokens for one in models) else {})}

    async def pay(self, model: str, request: Callable[[], Coroutine[Any, Any, Bought]]) -> Bought:
        """Sends a request once the cap allows. It then runs to its end even if cancelled, since it will be billed."""
        while not self._affordable(model):
            await self._landed.wait()
        task = asyncio.create_task(request())
        self._in_flight[task] = model
        task.add_done_callback(self._land)
        return await asyncio.shield(task)

    def _affordable(self, model: str) -> bool:
        """Returns whether the cap leaves room, counting each request in flight at its model's dearest reply."""
        if self.limit is None:
            return True
        usage, spent = self.usage[model], self.cost
        if spent >= self.limit:
            raise AbbelError(
                f"The replies have cost {spent:.4f}, which reaches --max-cost {self.limit:g}; "
                "raise it and repeat the command to continue."
            )
        if not usage.replies:
            return model not in self._in_flight.values()
        if not usage.priced_tokens:
            raise UserError(
                f"The server of {model} reports no cost, so --max-cost cannot hold; "
                f"add --prices {model}=IN/OUT per million tokens (0/0 if it is free)."
            )
        return spent + sum(self.usage[other].dearest for other in self._in_flight.values()) < self.limit

    def _land(self, task: asyncio.Task[Any]) -> None:
        del self._in_flight[task]
        if not task.cancelled() and task.exception() is None:
            self.progress.update(**self.totals())
        self._landed.set()
        self._landed.clear()

    async def collect(self) -> None:
        """Waits for the replies that are on their way."""
        if self._in_flight:
            self.progress.note(f"Waiting for the replies on their way ({len(self._in_flight)}); Ctrl-C drops them.")
            await asyncio.wait(self._in_flight)

    async def settle(self, model: str) -> None:
        """Waits for the model's requests that are now on their way."""
        if pending := [task for task, asked in self._in_flight.items() if asked == model]:
            await asyncio.wait(pending)

    async def drop(self, model: str) -> None:
        dropped = [task for task, asked in self._in_flight.items() if asked == model and task.cancel()]
        await asyncio.gather(*dropped, return_exceptions=True)


class CachedReply(BaseModel):
    request: str
    """A hash of the request and of the episode that made it."""
    model: str
    completion: Completion


class ReplyCache:
    """An append-only file. `earlier` holds what it had when it was opened."""

    def __init__(self, file: Path) -> None:
        self.file, self._whole = file, 0
        self._log: BinaryIO | None = None
        self.earlier: dict[str, CachedReply] = {}
        for number, line in enumerate(complete_lines(file), 1):
            try:
                cached = CachedReply.model_validate_json(line)
            except ValidationError:
                raise UserError(f"{file}, line {number}, is not a reply; delete that line.") from None
            self.earlier[cached.request] = cached
            self._whole += len(line)

    def add(self, cached: CachedReply) -> None:
        if self._log is None:
            self._log = self.file.open("ab")
            self._log.truncate(self._whole)  # A line that a kill cut short.
        self._log.write(
            mask(cached.model_dump_json(exclude_defaults=True, exclude={"completion": {"answer"}})).encode() + b"\n"
        )
        self._log.flush()

    def close(self) -> None:
        if self._log:
            os.fsync(self._log.fileno())
            self._log.close()


@dataclass
class EpisodeRequests:
    """One episode's requests. It follows the episode's task, so environments need not pass it to their models."""

    reply_cache: ReplyCache
    episode: str
    costs: list[float] = field(default_factory=list)
    _asked: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def current() -> "EpisodeRequests | None":
        return _CURRENT.get()

    @contextmanager
    def running(self) -> Iterator["EpisodeRequests"]:
        token = _CURRENT.set(self)
        try:
            yield self
        finally:
            _CURRENT.reset(token)

    def name(self, body: Mapping[str, Any]) -> str:
        """Returns a request's key. Equal requests are separate samples, whether one episode makes them or two."""
        digest = hashlib.blake2b(json.dumps([self.episode, body]).encode(), digest_size=16).hexdigest()
        self._asked[digest] += 1
        return f"{digest}-{self._asked[digest]}"


_CURRENT: ContextVar[EpisodeRequests | None] = ContextVar("episode_requests", default=None)
