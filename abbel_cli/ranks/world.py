"""The ranks of a job. A single process is the simplest case, and needs no torch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

from abbel_cli.errors import AbbelError
from abbel_cli.ranks.launch import is_rank

T = TypeVar("T")


@dataclass
class World:
    rank: int = 0
    size: int = 1
    group: Any = None
    team_size: int = 1
    """Neighbouring ranks that share one tensor-parallel engine."""
    catch_up: Callable[[], None] = lambda: None
    """Brings a team's engine to the same point on all its ranks. They must call it before any other collective."""
    patience: timedelta = timedelta(hours=12)
    """Ranks wait for each other's longest episode. One that has died is noticed by the heartbeat, not by this."""
    farewell: ExitStack = field(default_factory=ExitStack)
    """Closed once the ranks have finished talking to each other."""

    @property
    def leads(self) -> bool:
        """The leader alone writes logs and talks to the user."""
        return self.rank == 0

    def mine(self, items: Sequence[T]) -> Sequence[T]:
        """The episodes that this rank plays. Of each team, only the first rank plays any."""
        team, place = divmod(self.rank, self.team_size)
        return () if place else items[team :: self.size // self.team_size]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. No rank goes on until all have called it."""
        if self.size == 1:
            return [value]
        from torch.distributed import all_gather_object

        self.catch_up()
        values = [value] * self.size
        all_gather_object(values, value, self.group)
        return values

    def on_leader(self, action: Callable[[], T]) -> T:
        """Once all ranks are here, the leader acts, and all get its result or its refusal."""
        self.gather(None)
        outcome: Any = None
        try:
            outcome = action() if self.leads else None
        except AbbelError as error:
            outcome = error
        if isinstance(outcome := self.gather(outcome)[0], AbbelError):
            raise outcome
        return outcome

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
    if not is_rank() or int(os.environ["WORLD_SIZE"]) == 1:
        yield
        return
    import torch
    import torch.distributed as dist

    from abbel_cli.ranks.heartbeat import heartbeat

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=WORLD.patience)
    WORLD.rank, WORLD.size = dist.get_rank(), dist.get_world_size()
    WORLD.group = dist.new_group(backend="gloo", timeout=WORLD.patience)
    with WORLD.farewell, heartbeat():
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
