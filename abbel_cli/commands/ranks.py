"""What the commands that can use several GPUs have in common."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

import typer

from abbel_cli.commands.display import run_live
from abbel_cli.distributed.ranks import RankGroup, is_rank, join_ranks, launch
from abbel_cli.util.progress import Progress

T = TypeVar("T")
Gpus = Annotated[
    int, typer.Option(min=1, help="Use this many of the machine's GPUs. For several machines, use torchrun.")
]
COMMAND_LINE: list[str] = []
"""The subcommand and its arguments, for the ranks to repeat."""


def run_on_ranks(gpus: int, job: Callable[[Progress, RankGroup], Coroutine[Any, Any, T]]) -> T:
    """Returns only in the process that should print the result."""

    if gpus > 1 and not is_rank():
        raise typer.Exit(launch(gpus, COMMAND_LINE))
    with join_ranks() as ranks:
        result = run_live(lambda progress: job(progress if ranks.is_leader else Progress(), ranks))
    if not ranks.is_leader:
        raise typer.Exit
    return result
