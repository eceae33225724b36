import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from abbel_cli.commands.options import Json


def prepare(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A folder with wiki-18.jsonl.gz and the index's files; else a download."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write. Repeating the command continues it.")] = Path(
        "data/wiki18"
    ),
    index: Annotated[
        Literal["e5-flat", "e5-hnsw", "bm25", "none"], typer.Option(help="The ready index; the paper used e5-flat.")
    ] = "e5-flat",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much disk it needs.")] = False,
    json: Json = False,
) -> None:
    """Wikipedia 2018 in 21 million passages, and an index of it."""
    from abbel_cli.commands.display import print_json, run_live
    from abbel_cli.data.wiki18 import prepare_wiki18
    from abbel_cli.progress import Progress

    async def job(progress: Progress) -> dict:
        return prepare_wiki18(out, index, source, dry_run, progress)

    facts = run_live(job)
    if json:
        print_json(facts)
    elif not dry_run:
        flags = [word for name in ("corpus", "index") if name in facts for word in (f"--{name}", facts[name])]
        typer.echo(f"Serve it with: abbel retriever up {shlex.join(flags)}")
