from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.util.interrupts import interruptible


def export(
    checkpoint: Annotated[Path, typer.Argument(help="A checkpoint, or a run, which stands for its latest.")],
    out: Annotated[Path, typer.Option(help="A new folder for the model.")],
    bf16: Annotated[
        bool, typer.Option("--bf16", help="Half the size, but rounding loses part of what LoRA learned.")
    ] = False,
) -> None:
    """Write a checkpoint as a plain fp32 model that loads without peft, with its mode, prompts and tools."""
    try:
        with interruptible():
            from abbel_cli.runs.exporting import export as write

            typer.echo(write(checkpoint, out, bf16))
    except KeyboardInterrupt:
        typer.echo(f"Stopped, and {out} was not written.", err=True)
        raise
