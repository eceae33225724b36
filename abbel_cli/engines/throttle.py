"""How many requests a server is sent at once: all that are wanted, until it objects."""

import asyncio
import math
from collections import deque

_GROWTH = 0.25


class Throttle:
    """Each refusal takes a place away and four replies win one back.

    A server that is full refuses every surplus request, so the limit falls straight to what it can take. Halving
    instead would let a server that fails a few requests at random starve the job.
    """

    def __init__(self) -> None:
        self.limit = math.inf
        self._busy = self._peak = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    def answered(self) -> None:
        self.limit += _GROWTH

    def refused(self) -> None:
        self.limit = max(min(self.limit, self._peak) - 1, 1)

    async def __aenter__(self) -> None:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                await self.__aexit__()
            raise

    async def __aexit__(self, *error: object) -> None:
        self._busy -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._busy + 1 <= self.limit:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._busy += 1
        self._peak = max(self._peak, self._busy)
