"""What a job's requests have cost, and the cap on it."""

import asyncio
import re
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from abbel_cli.agent.records import Reply
from abbel_cli.errors import AbbelError, UserError
from abbel_cli.progress import Progress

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
        """A reply whose cost is missing counts at the rate of the others."""
        return self.reported_cost * (self.tokens / self.priced_tokens if self.priced_tokens else 1)


class Wallet:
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
        """Without a cost, if no reply has one."""
        models = self.usage.values()
        totals = {"replies": sum(one.replies for one in models), "tokens": sum(one.tokens for one in models)}
        return {**totals, **({"cost": self.cost} if any(one.priced_tokens for one in models) else {})}

    async def pay(self, model: str, request: Callable[[], Coroutine[Any, Any, Bought]]) -> Bought:
        """Once it is sent, a request runs to its end even if its episode is cancelled, since it will be billed."""
        while not self._affordable(model):
            await self._landed.wait()
        task = asyncio.create_task(request())
        self._in_flight[task] = model
        task.add_done_callback(self._land)
        return await asyncio.shield(task)

    def _affordable(self, model: str) -> bool:
        """Each request in flight is expected to cost as much as its model's dearest. A model's first goes alone."""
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
        """Wait for the replies that are on their way."""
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
