"""Ends this rank soon after any other dies, even while it is deep in a rollout or waiting in a collective."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from abbel_cli.ranks.stopping import StoppedTogether

LOST = "Another rank has stopped, so this one stops too; repeat the command to continue from the last checkpoint."
_EVERY_S = 1.0
_SILENCE = timedelta(seconds=45)


@contextmanager
def heartbeat() -> Iterator[None]:
    group, launcher, finished = dist.new_group(backend="gloo", timeout=_SILENCE), os.getppid(), threading.Event()

    def beat() -> None:
        while os.getppid() == launcher:
            all_finished = torch.tensor(int(finished.wait(_EVERY_S)))
            try:
                dist.all_reduce(all_finished, dist.ReduceOp.MIN, group)
            except RuntimeError:
                break
            if all_finished:
                return
        print(f"Error: {LOST}", file=sys.stderr, flush=True)
        for child in psutil.Process().children(recursive=True):
            child.kill()
        os._exit(1)

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    except RuntimeError:
        # A collective that lost its peer raises first. If that is the cause, the heartbeat will say it plainly.
        thread.join(3 * _EVERY_S)
        raise
    except StoppedTogether:
        finished.set()
        thread.join()
        raise
    finished.set()
    thread.join()
