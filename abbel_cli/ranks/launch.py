"""`--gpus N`: the same command again, once for each GPU, under torchrun's launcher."""

import logging
import os
import sys
from collections.abc import Sequence
from uuid import uuid4

from abbel_cli.errors import AbbelError, UserError


def is_rank() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launch(count: int, args: Sequence[str]) -> int:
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
        elastic_launch(config, sys.executable)("-m", "abbel_cli", *args)
    except SignalException:
        return 130
    except ChildFailedError as error:
        rank, failure = min(error.failures.items(), key=lambda item: (item[1].exitcode == -15, item[1].exitcode))
        if failure.exitcode > 0:
            return max(other.exitcode for other in error.failures.values())
        advice = "repeat the command to continue from the last checkpoint"
        raise AbbelError(f"Rank {rank} was killed by {failure.signal_name()}, so all have stopped; {advice}.") from None
    return 0
