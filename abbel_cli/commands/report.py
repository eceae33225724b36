from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from abbel_cli.commands.options import Json, app_for
from abbel_cli.errors import UserError

if TYPE_CHECKING:
    from rich.table import Table

    from abbel_cli.progress import Progress
    from abbel_cli.reporting.report import Report
    from abbel_cli.reporting.sheets import Sheet

_MOST_DIFFERENCES = 15


def build(args: list[str]) -> typer.Typer:
    return app_for(report)


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, or evaluation folders.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder to write to; by default `report`, in one folder or beside several.")
    ] = None,
    published: Annotated[Path | None, typer.Option(help="A CSV file of figures to show beside these.")] = None,
    transcript_mb: Annotated[float, typer.Option(min=0, help="The most megabytes of episodes in the page.")] = 30,
    json: Json = False,
) -> None:
    """Write tables, figures and one self-contained HTML page. Runs that differ only in their seed are pooled."""
    from abbel_cli.commands.display import console, print_json, printable, run_live
    from abbel_cli.reporting.report import write_report
    from abbel_cli.reporting.sheets import sheets

    async def job(progress: "Progress") -> "Report":
        return write_report(runs, out, published, transcript_mb, progress)

    result = run_live(job)
    for note in result.notes:
        console(stderr=True).print(printable(note), soft_wrap=True)
    if json:
        print_json(result.record())
    else:
        for sheet in sheets(result.rows):
            console().print(_table(sheet, "Mean ± standard error"))
        for sheet in sheets(result.comparisons, differences=True):
            console().print(_table(sheet, "Differences on paired tasks", _MOST_DIFFERENCES))
        console().print(printable(f"Wrote {result.page}, with its tables and figures beside it."), soft_wrap=True)
    if result.problems:
        raise UserError(printable("\nError: ".join(result.problems)))


def _table(sheet: "Sheet", heading: str, most: int | None = None) -> "Table":
    from rich import box
    from rich.table import Table
    from rich.text import Text

    from abbel_cli.commands.display import printable

    title = Text(printable(f"{heading}: {sheet.title}"), "table.title")
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, numeric in sheet.columns.items():
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for row in sheet.rows[:most]:
        table.add_row(*(Text(printable(f"{c.value} {c.error}".rstrip()), "bold" if c.clear else "") for c in row))
    if hidden := len(sheet.rows) - table.row_count:
        table.caption = f"{hidden} more in comparisons.csv and in the page."
    return table
