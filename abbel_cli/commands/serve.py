from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import LiveProgress
from abbel_cli.commands.options import TrustCode, app_for, schemas_for
from abbel_cli.serving.settings import NOT_FOR_SERVING, ServeSettings
from abbel_cli.util.interrupts import run_interruptibly


def build(args: list[str]) -> typer.Typer:
    return app_for(serve, *schemas_for(ServeSettings, None, args), hide=NOT_FOR_SERVING)


def serve(
    run: Annotated[
        Path | None, typer.Argument(help="A run, a checkpoint or an export, with its mode and prompts.")
    ] = None,
    trust_code: TrustCode = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """An OpenAI-compatible endpoint that applies a memory mode to any agent's history."""
    from abbel_cli.serving import job

    run_interruptibly(job.serve(run, flags, LiveProgress(), trust_code))
