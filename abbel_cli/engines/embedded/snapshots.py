"""The prefix cache of recurrent layers. A state cannot be cut back, so a prompt can start only where one was kept."""

from collections import OrderedDict

from torch import nn

from abbel_cli.engines.embedded.linear import Adapter
from abbel_cli.engines.embedded.sequence import Sequence
from abbel_cli.models.recurrent import State

States = dict[nn.Module, State]


class StateSnapshots:
    """Holds at most `capacity`, and forgets the least recently used first."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._kept = capacity, OrderedDict[tuple[Adapter | None, tuple[int, ...]], States]()

    def longest(self, adapter: Adapter | None, tokens: list[int]) -> tuple[int, States]:
        """Returns the length and states of the longest prefix that has any."""
        wanted = tuple(tokens)
        found = (known for owner, known in self._kept if owner is adapter and known == wanted[: len(known)])
        if not (best := max(found, key=len, default=())):
            return 0, {}
        self._kept.move_to_end((adapter, best))
        return len(best), dict(self._kept[adapter, best])

    def add(self, sequence: Sequence) -> None:
        # Each is a view of its whole batch's.
        own = {layer: {name: part.clone() for name, part in state.items()} for layer, state in sequence.states.items()}
        self._kept[sequence.adapter, tuple(sequence.tokens[: sequence.computed])] = own
        if len(self._kept) > self.capacity:
            self._kept.popitem(last=False)

    def clear(self) -> None:
        self._kept.clear()
