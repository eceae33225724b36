from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.commands.display import console, print_json, printable, rich_table, run_plain, summary_tables
from abbel_cli.commands.options import Json
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import write_text

_MOST_DIFFERENCES = 15
By = Annotated[str | None, typer.Option(help="Show results by this column of the tasks' data, or by `task`.")]


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or evaluation folders.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder to write to; by default `report`, in one folder or beside several.")
    ] = None,
    published: Annotated[Path | None, typer.Option(help="A CSV file of figures to show beside these.")] = None,
    transcript_mb: Annotated[float, typer.Option(min=0, help="The most megabytes of episodes in the page.")] = 30,
    by: By = None,
    json: Json = False,
) -> None:
    """Write tables, figures and one self-contained HTML page. Runs that differ only in their seed are pooled."""
    from abbel_cli.reporting.breakdown import breakdown
    from abbel_cli.reporting.report import BREAKDOWN_FILE, write_report
    from abbel_cli.reporting.text_tables import as_csv, text_tables

    parts = run_plain(lambda progress: breakdown(runs, by, progress)) if by else []
    result = run_plain(lambda progress: write_report(runs, out, published, transcript_mb, progress))
    if parts:
        write_text(result.page.with_name(BREAKDOWN_FILE), as_csv(parts))
    for note in result.notes:
        console(stderr=True).print(printable(note), soft_wrap=True)
    if json:
        print_json(result.record() | ({"breakdown": parts} if parts else {}))
    else:
        for sheet in text_tables(result.rows):
            console().print(rich_table(sheet, "Mean ± standard error"))
        for sheet in text_tables(result.comparisons, differences=True):
            console().print(rich_table(sheet, "Differences on paired tasks", _MOST_DIFFERENCES))
        if parts:
            console().print(summary_tables(parts, f"By {by}"))
        console().print(printable(result.headline), style="bold", soft_wrap=True)
        console().print(printable(f"Wrote {result.page}, with its tables and figures beside it."), soft_wrap=True)
    if result.problems:
        raise UserError(printable("\nError: ".join(result.problems)))
