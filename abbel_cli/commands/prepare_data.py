import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer

from abbel_cli.commands.display import console, facts_table, print_json, printable, run_live, run_plain
from abbel_cli.commands.options import Json


def build(args: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, help="Download a dataset, or convert local files.")
    for command in (qa, wiki18, colbench, games):
        app.command()(command)
    return app


def qa(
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
    from abbel_cli.tasks.qa.prepare import prepare_qa

    facts = run_plain(
        lambda progress: prepare_qa(
            out, sources or [], test_sources or [], progress, seed, test_share, validation_share
        )
    )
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


def wiki18(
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
    from abbel_cli.tasks.qa.wiki18 import prepare_wiki18

    facts = run_plain(lambda progress: prepare_wiki18(out, index, source, dry_run, progress))
    if json:
        print_json(facts)
    elif not dry_run:
        flags = [word for name in ("corpus", "index") if name in facts for word in (f"--{name}", facts[name])]
        typer.echo(f"Serve it with: abbel retriever up {shlex.join(flags)}")


def colbench(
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
    from abbel_cli.tasks.colbench.prepare import prepare_colbench

    facts = run_live(lambda progress: prepare_colbench(source, test_source, out, check, progress))
    if json:
        return print_json({"out": str(out), **facts})
    lines = ["Row {row} ({split}) scores {pass_rate:g}: {cause}".format_map(task) for task in facts.get("faulty", [])]
    if check:
        total = sum(facts["tasks"].values())
        lines.append(f"{total - len(lines)} of {total} references score 1.")
    sizes = ", ".join(f"{size} {split}" for split, size in facts["tasks"].items())
    console().print(printable("\n".join([*lines, f"Saved {sizes} tasks; use them with --data {out}."])), soft_wrap=True)


def games(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A folder of PAPRIKA config files, or one file, in place of a download."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write. The games look in the default one.")] = Path(
        "data/games"
    ),
    json: Json = False,
) -> None:
    """The six PAPRIKA games: their instances, and the prompts of their simulators and judges."""
    from abbel_cli.tasks.games.data import prepare_games

    games = run_plain(lambda progress: prepare_games(source, out, progress))
    if json:
        print_json({"out": str(out), "games": games})
    else:
        sizes = {name: ", ".join(f"{size} {split}" for split, size in splits.items()) for name, splits in games.items()}
        console().print(facts_table(sizes))
        console().print(f"Saved in {out}.", soft_wrap=True)
