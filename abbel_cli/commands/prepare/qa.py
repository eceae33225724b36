from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.commands.options import Json


def prepare(
    sources: Annotated[
        list[Path] | None,
        typer.Option("--from", help="A file of questions, or a folder of train and test files. It may be repeated."),
    ] = None,
    test_sources: Annotated[
        list[Path] | None, typer.Option("--test-from", help="The same, for questions that are only to be tested on.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write, for --data.")] = Path("data/qa"),
    seed: Annotated[int, typer.Option(min=0, help="Decides which questions are held out.")] = 0,
    test_share: Annotated[
        float | None, typer.Option(min=0, max=1, help="Held out for testing; 0.2, or 0 if there are test questions.")
    ] = None,
    validation_share: Annotated[float, typer.Option(min=0, max=1, help="Held out for --eval-every.")] = 0.05,
    json: Json = False,
) -> None:
    """Questions in three splits, and their paragraphs as a corpus. Without --from, the paper's seven datasets."""
    from abbel_cli.commands.display import console, print_json, printable, run_live
    from abbel_cli.data.qa import prepare_qa
    from abbel_cli.progress import Progress

    async def job(progress: Progress) -> dict:
        return prepare_qa(out, sources or [], test_sources or [], progress, seed, test_share, validation_share)

    facts = run_live(job)
    if json:
        return print_json({"out": str(out), **facts})
    lines = [f"{split}: {_by_source(counts)}" for split, counts in facts["questions"].items()]
    if facts["repeats_dropped"]:
        lines.append(f"Dropped {facts['repeats_dropped']:,} questions that repeat others.")
    if facts["passages"]:
        lines.append(f"{out / 'corpus.jsonl'}: {facts['passages']:,} passages")
        if facts["without_paragraphs"]:
            lines.append(f"It has no paragraphs for these questions: {_by_source(facts['without_paragraphs'])}.")
    else:
        lines.append("These questions come without paragraphs; `abbel prepare-data wiki18` fetches a corpus.")
    console().print(printable("\n".join([*lines, f"Use them with --data {out}."])), soft_wrap=True)


def _by_source(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {source}" for source, count in counts.items()) or "none"
