"""What the commands that can use several GPUs have in common."""

from collections.abc import Callable, Coroutine
from typing import Annotated, Any, TypeVar

import typer

from abbel_cli.progress import Progress
from abbel_cli.ranks.launch import is_rank, launch
from abbel_cli.ranks.world import WORLD, joined

T = TypeVar("T")
Gpus = Annotated[
    int, typer.Option(min=1, help="Use this many of the machine's GPUs. For several machines, use torchrun.")
]
COMMAND_LINE: list[str] = []
"""The subcommand and its arguments, for the ranks to repeat."""


def run_on_ranks(gpus: int, job: Callable[[Progress], Coroutine[Any, Any, T]]) -> T:
    """Returns only in the process that should print the result."""
    from abbel_cli.commands.display import run_live

    if gpus > 1 and not is_rank():
        raise typer.Exit(launch(gpus, COMMAND_LINE))
    with joined():
        result = run_live(job if WORLD.leads else lambda progress: job(Progress()))
    if not WORLD.leads:
        raise typer.Exit
    return result
