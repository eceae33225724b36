"""The process that trains and evaluates one run of a study."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

from abbel_cli.cpu.allocator import keep_freed_memory
from abbel_cli.distributed.ranks import RankGroup, is_rank, join_ranks, launch
from abbel_cli.evaluation.sweep import EvalRequest, evaluate
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.training.job import train
from abbel_cli.util.concurrency import in_background
from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.interrupts import run_interruptibly
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import MaskedStream


class _Log(Progress):
    def note(self, text: str) -> None:
        print(text, flush=True)

    def begin(self, phase: str, total: int | None = None, done: int = 0) -> None:
        self.note(f"{phase}…")

    def step(self, metrics: Any) -> None:
        self.note("  ".join(f"{name} {metrics[name]:.3g}" for name in ("step", "reward", "success", "step_s")))


async def _work(ranks: RankGroup, recipe: str, out: str, alike: list[str], vary: dict[str, Any]) -> None:
    log = _Log() if ranks.is_leader else Progress()
    await train(load_recipe(recipe), Path(out), log, ranks=ranks, same_warm_start=[Path(run) for run in alike])
    request = EvalRequest(recipe, [Path(out)], out=Path(out) / "eval" / "-".join(["test", *vary]), vary=vary)
    if problems := (await evaluate(request, log, ranks)).problems:
        raise UserError(problems[0])


def _stop_with(parent: int) -> None:
    """Stops this process once the study is gone, so that the study can be repeated at once after a kill."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    sys.stdout = sys.stderr = MaskedStream(sys.stdout)
    keep_freed_memory()
    order, parent, gpus = map(json.loads, sys.argv[1:])
    if not is_rank():
        in_background(lambda: _stop_with(parent))
    try:
        if gpus > 1 and not is_rank():
            sys.exit(launch(gpus, sys.argv[1:], "abbel_cli.studies.worker"))
        with join_ranks() as ranks:
            run_interruptibly(_work(ranks, **order))
    except (AbbelError, KeyboardInterrupt) as error:
        sys.exit(f"Error: {str(error) or 'it was stopped'}")
