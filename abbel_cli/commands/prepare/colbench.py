from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.commands.options import Json


def prepare(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A file of tasks, or a folder with train.jsonl and test.jsonl; else a download."),
    ] = None,
    test_source: Annotated[
        Path | None, typer.Option("--test-from", help="A file of test tasks, in place of a tenth of --from's file.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write, for --data.")] = Path("data/colbench"),
    check: Annotated[
        bool, typer.Option("--check", help="Score each reference against itself, and list those that fail.")
    ] = False,
    json: Json = False,
) -> None:
    """ColBench's back-end tasks, split into train, validation and test."""
    from abbel_cli.commands.display import console, print_json, printable, run_live
    from abbel_cli.data.colbench_prepare import prepare_colbench

    facts = run_live(lambda progress: prepare_colbench(source, test_source, out, check, progress))
    if json:
        return print_json({"out": str(out), **facts})
    lines = ["Row {row} ({split}) scores {pass_rate:g}: {cause}".format_map(task) for task in facts.get("faulty", [])]
    if check:
        total = sum(facts["tasks"].values())
        lines.append(f"{total - len(lines)} of {total} references score 1.")
    sizes = ", ".join(f"{size} {split}" for split, size in facts["tasks"].items())
    console().print(printable("\n".join([*lines, f"Saved {sizes} tasks; use them with --data {out}."])), soft_wrap=True)
