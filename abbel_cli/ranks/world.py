"""The ranks of a job. A single process is the simplest case, and needs no torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from abbel_cli.errors import AbbelError

T = TypeVar("T")

# Ranks wait for each other's longest episode. A rank that has died is noticed by the heartbeat, not by this.
_PATIENCE = timedelta(hours=12)


@dataclass
class World:
    rank: int = 0
    size: int = 1
    group: Any = None
    farewell: ExitStack = field(default_factory=ExitStack)
    """Closed once the ranks have finished talking to each other."""

    @property
    def leads(self) -> bool:
        """The leader alone writes logs and talks to the user."""
        return self.rank == 0

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.rank :: self.size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. No rank goes on until all have called it."""
        if self.size == 1:
            return [value]
        from torch.distributed import all_gather_object

        values = [value] * self.size
        all_gather_object(values, value, self.group)
        return values

    def on_leader(self, action: Callable[[], T]) -> T:
        """Once all ranks are here, the leader acts, and all get its result or its refusal."""
        self.gather(None)
        outcome: T | AbbelError | None = None
        try:
            outcome = action() if self.leads else None
        except AbbelError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], AbbelError):
            raise outcome
        return outcome  # type: ignore[return-value]

    @contextmanager
    def led(self, context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """The leader enters a context for all ranks, and leaves it only when all have finished the block."""
        with ExitStack() as stack:
            yield self.on_leader(lambda: stack.enter_context(context()))
            self.on_leader(stack.close)


WORLD = World()


@contextmanager
def joined() -> Iterator[None]:
    """Join the other ranks, if torchrun started this process as one of several."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield
        return
    import torch
    import torch.distributed as dist

    from abbel_cli.ranks.heartbeat import heartbeat

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=_PATIENCE)
    WORLD.rank, WORLD.size = dist.get_rank(), dist.get_world_size()
    WORLD.group = dist.new_group(backend="gloo", timeout=_PATIENCE)
    with WORLD.farewell, heartbeat():
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
