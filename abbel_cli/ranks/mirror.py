"""Tensor parallelism: the ranks of a team hold one engine between them, and must drive it identically."""

from typing import Any

import torch.distributed as dist

from abbel_cli.engines.sampler import Backend, Completion, Request
from abbel_cli.ranks.world import WORLD


class Mirror:
    """The team's first rank plays the episodes, whose timing no other could repeat, and the rest copy its requests.

    Weights, adapters and sleep need no copying, since every rank deals with those at the same point of the loop.
    """

    def __init__(self, backend: Backend, team_size: int) -> None:
        self._backend, self._changes = backend, list[tuple[int, Request | None]]()
        self._team, _ = dist.new_subgroups(team_size, backend="gloo", timeout=WORLD.patience)
        WORLD.team_size, WORLD.catch_up = team_size, self.catch_up

    def close(self) -> None:
        """The team breaks up, since a later engine may be split another way."""
        WORLD.team_size, WORLD.catch_up = 1, lambda: None
        self._backend.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def add(self, key: int, request: Request) -> None:
        self._changes.append((key, request))

    def abort(self, key: int) -> None:
        self._changes.append((key, None))

    def step(self) -> dict[int, Completion]:
        self._agree(stepping=True)
        return self._backend.step()

    def catch_up(self) -> None:
        """The first rank says that it has stopped stepping for now; the others step along until it does."""
        while self._agree(stepping=False):
            self._backend.step()

    def _agree(self, stepping: bool) -> bool:
        message: list[Any] = [self._changes, stepping]
        dist.broadcast_object_list(message, group=self._team, group_src=0)
        self._changes = []
        for key, request in message[0]:
            if request:
                self._backend.add(key, request)
            else:
                self._backend.abort(key)
        return message[1]
