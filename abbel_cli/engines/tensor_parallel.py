"""Tensor parallelism: the ranks of a group hold one engine between them, and must drive it identically."""

from typing import Any

import torch.distributed as dist

from abbel_cli.distributed.ranks import RankGroup
from abbel_cli.engines.sampler import Backend, Request, SampledTokens


class TensorParallelBackend:
    """The group's first rank plays the episodes, whose timing no other could repeat, and the rest copy its requests.

    Weights, adapters and sleep need no copying, since every rank deals with those at the same point of the loop.
    """

    def __init__(self, backend: Backend, ranks: RankGroup, tp_size: int) -> None:
        self._backend, self.ranks, self._changes = backend, ranks, list[tuple[int, Request | None]]()
        self._tp_group, _ = dist.new_subgroups(tp_size, backend="gloo", timeout=self.ranks.patience)
        self.ranks.tp_size, self.ranks.catch_up = tp_size, self.catch_up

    def close(self) -> None:
        """Closes the engine and breaks up the group, since a later engine may be split another way."""
        self.ranks.tp_size, self.ranks.catch_up = 1, lambda: None
        self._backend.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)

    def add(self, key: int, request: Request) -> None:
        self._changes.append((key, request))

    def abort(self, key: int) -> None:
        self._changes.append((key, None))

    def step(self) -> dict[int, SampledTokens]:
        self._agree(stepping=True)
        return self._backend.step()

    def catch_up(self) -> None:
        """Steps along with the first rank until that says that it has stopped."""
        while self._agree(stepping=False):
            self._backend.step()

    def _agree(self, stepping: bool) -> bool:
        message: list[Any] = [self._changes, stepping]
        dist.broadcast_object_list(message, group=self._tp_group, group_src=0)
        self._changes = []
        for key, request in message[0]:
            if request:
                self._backend.add(key, request)
            else:
                self._backend.abort(key)
        return message[1]
