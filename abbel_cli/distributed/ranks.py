"""The ranks of a job, and their launch. A single process is the simplest case, and needs no torch."""

import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar
from uuid import uuid4

from abbel_cli.util.errors import AbbelError, UserError

T = TypeVar("T")


@dataclass
class RankGroup:
    rank: int = 0
    size: int = 1
    group: Any = None
    """None for one process, and for ranks that are only planned for: each is then taken to be like this one."""
    tp_size: int = 1
    """Neighbouring ranks that share one tensor-parallel engine."""
    catch_up: Callable[[], None] = lambda: None
    """Brings a shared engine to the same point on all its ranks. They must call it before any other collective."""
    patience: timedelta = timedelta(hours=12)
    """Ranks wait for each other's longest episode. One that has died is noticed by the heartbeat, not by this."""
    on_exit: ExitStack = field(default_factory=ExitStack)
    """Closed once the ranks have finished talking to each other."""
    signalled: bool = False
    """Whether this rank has had a signal to stop."""

    @property
    def is_leader(self) -> bool:
        """Whether this is the rank that writes logs and talks to the user."""
        return self.rank == 0

    def local_share(self, items: Sequence[T]) -> Sequence[T]:
        """Returns the episodes that this rank plays. Of a tensor-parallel group, only the first rank plays any."""
        engine, tp_rank = divmod(self.rank, self.tp_size)
        return () if tp_rank else items[engine :: self.size // self.tp_size]

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, on every rank. No rank goes on until all have called it."""
        if self.group is None:
            return [value] * self.size
        from torch.distributed import all_gather_object

        self.catch_up()
        values = [value] * self.size
        all_gather_object(values, value, self.group)
        return values

    def on_leader(self, action: Callable[[], T]) -> T:
        """Runs the action on the leader once all ranks are here, and gives all its result or its refusal."""
        self.all_gather(None)
        outcome: Any = None
        try:
            outcome = action() if self.is_leader else None
        except AbbelError as error:
            outcome = error
        if isinstance(outcome := self.all_gather(outcome)[0], AbbelError):
            raise outcome
        return outcome

    @contextmanager
    def leader_context(self, context: Callable[[], AbstractContextManager[T]]) -> Iterator[T]:
        """Enters a context on the leader for all ranks, and leaves it only when all have finished the block."""
        with ExitStack() as stack:
            yield self.on_leader(lambda: stack.enter_context(context()))
            self.on_leader(stack.close)


@contextmanager
def join_ranks() -> Iterator[RankGroup]:
    """Joins the other ranks, if torchrun started this process as one of several."""
    ranks = RankGroup()
    if not is_rank() or int(os.environ["WORLD_SIZE"]) == 1:
        yield ranks
        return
    import torch
    import torch.distributed as dist

    from abbel_cli.distributed.stopping import heartbeat, on_orderly_end

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=ranks.patience)
    ranks.rank, ranks.size = dist.get_rank(), dist.get_world_size()
    ranks.group = dist.new_group(backend="gloo", timeout=ranks.patience)

    def leave() -> None:
        if dist.is_initialized():  # A group that is left to the interpreter's exit may abort the process.
            dist.destroy_process_group()

    with on_orderly_end(leave), ranks.on_exit, heartbeat():
        yield ranks


def is_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(count: int, args: Sequence[str], module: str = "abbel_cli") -> int:
    """Returns the exit status. Without a GPU the ranks share the CPU, which is good for trying a setup only."""
    import torch
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    if torch.cuda.is_available() and count > torch.cuda.device_count():
        raise UserError(f"This machine has {torch.cuda.device_count()} GPUs; lower --gpus.")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(torch.get_num_threads() // count, 1)))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "600")  # On a signal, ranks end their update and save.
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.getLogger("torch.distributed").setLevel(logging.CRITICAL)
    here = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, count, run_id=uuid4().hex, max_restarts=0, **here)  # type: ignore[arg-type]
    try:
        elastic_launch(config, sys.executable)("-m", module, *args)
    except SignalException:
        return 130
    except ChildFailedError as error:
        rank, failure = min(error.failures.items(), key=lambda item: (item[1].exitcode == -15, item[1].exitcode))
        if failure.exitcode > 0:
            return max(other.exitcode for other in error.failures.values())
        advice = "repeat the command to continue from the last checkpoint"
        raise AbbelError(f"Rank {rank} was killed by {failure.signal_name()}, so all have stopped; {advice}.") from None
    return 0
