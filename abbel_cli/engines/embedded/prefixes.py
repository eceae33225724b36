"""Keys and values of earlier sequences, found again by the longest prefix that a new prompt shares with one."""

from bisect import bisect_left, insort
from collections import Counter, OrderedDict

from torch import Tensor

from abbel_cli.engines.embedded.linear import Adapter
from abbel_cli.models.tokens import common_prefix


class PrefixStore:
    """Holds at most `capacity` distinct pages, and forgets the least recently used sequence first."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._users = capacity, Counter[int]()
        self._sorted: dict[Adapter | None, list[tuple[int, ...]]] = {}
        self._pages: OrderedDict[tuple[Adapter | None, tuple[int, ...]], list[Tensor]] = OrderedDict()

    def longest(self, adapter: Adapter | None, tokens: list[int]) -> tuple[int, list[Tensor]]:
        """In sorted order, the longest match is with a neighbour."""
        known, wanted = self._sorted.get(adapter, []), tuple(tokens)
        place = bisect_left(known, wanted)
        shared, best = max(
            ((common_prefix(k, wanted), k) for k in known[max(place - 1, 0) : place + 1]), default=(0, ())
        )
        if not shared:
            return 0, []
        self._pages.move_to_end((adapter, best))
        return shared, self._pages[adapter, best]

    def add(self, adapter: Adapter | None, tokens: list[int], pages: list[Tensor]) -> None:
        known, new = self._sorted.setdefault(adapter, []), tuple(tokens)
        place = bisect_left(known, new)
        if place < len(known) and known[place][: len(new)] == new:
            return
        if place and new[: len(known[place - 1])] == known[place - 1]:
            self._forget(adapter, known[place - 1])
        insort(known, new)
        self._pages[adapter, new] = pages
        self._users.update(map(id, pages))
        while len(self._users) > self.capacity:
            self._forget(*next(iter(self._pages)))

    def clear(self) -> None:
        self._users.clear()
        self._sorted.clear()
        self._pages.clear()

    def _forget(self, adapter: Adapter | None, tokens: tuple[int, ...]) -> None:
        known = self._sorted[adapter]
        del known[bisect_left(known, tokens)]
        for page in map(id, self._pages.pop((adapter, tokens))):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
