"""Summary rows and facts, for the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Table

from abbel_cli.commands.display import printable
from abbel_cli.evaluation.metrics import LEFT_TO_THE_FILES, ended, is_share

_BREAKDOWNS = ("end_", "scored_", "em_")
_TROUBLES = ("errors", "retries")


def summary_table(rows: Sequence[Mapping[str, Any]]) -> Table:
    """Each mean with its standard error. What all rows share goes in the title."""
    rows = [{**row, "ended": ended(row) or None} for row in rows]
    names = [
        n
        for n in dict.fromkeys(name for row in rows for name in row)
        if not n.endswith("_sem") and n not in LEFT_TO_THE_FILES
    ]
    names = [name for name in names if any(row.get(name) is not None for row in rows)]
    names = [name for name in names if not name.startswith(_BREAKDOWNS)]
    names = [name for name in names if not name.endswith(_TROUBLES) or any(row.get(name) for row in rows)]
    plain = [name for name in names if not any(f"{name}_sem" in row for row in rows)]
    shared = [
        name
        for name in plain
        if name not in ("step", "errors", "ended") and all(row.get(name) == rows[0].get(name) for row in rows)
    ]
    title = ", ".join(f"{name} {_cell(rows[0], name)}" for name in shared)
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    columns = [name for name in names if name not in shared]
    for name in columns:
        table.add_column(
            name.replace("_", " "), justify="left" if isinstance(rows[0].get(name), str) else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*(_cell(row, name) for name in columns))
    return table


def _cell(row: Mapping[str, Any], name: str) -> str:
    value, error = row.get(name), row.get(f"{name}_sem")
    if not isinstance(value, float):
        return "" if value is None else printable(str(value))
    form = ".1%" if is_share(name) else ".0f" if name.endswith("tokens") else ".3f"
    return format(value, form) + ("" if error is None else f" ± {error:{form}}")


def facts_table(facts: Mapping[str, Any]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, f"{value:,.{0 if abs(value) >= 100 else 3}f}" if isinstance(value, float) else str(value))
    return table
