"""Rows as tables: for people to read, and as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, get_args

from abbel_cli.core.metrics import LEFT_TO_THE_FILES, PASS_AT, ended, is_share
from abbel_cli.core.records import End
from abbel_cli.reporting.charts import words
from abbel_cli.reporting.pooling import Difference
from abbel_cli.util.numbers import number, percent
from abbel_cli.util.sequences import grouped

_ALWAYS_A_COLUMN = ("setting", "step", "against", "against_step", "errors", "ended")
_COUNTS = ("seeds", "episodes", "errors", "tasks")
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class TextCell:
    value: str
    error: str = ""
    clear: bool = False
    """A difference of more than two standard errors."""


@dataclass(frozen=True)
class TextTable:
    title: str
    """What all its rows share."""
    columns: dict[str, bool]
    """Each heading, and whether numbers stand under it."""
    rows: list[list[TextCell]]
    row_names: int
    """The number of leading columns that tell the rows apart."""


def text_tables(rows: Sequence[Mapping[str, Any]], differences: bool = False) -> list[TextTable]:
    """Returns a table for each environment, since each has figures of its own."""
    return [_text_table(group, differences) for group in grouped(rows, lambda row: row["env"]).values()]


def _names(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns all the rows' columns. One that only later rows have follows the column that it follows there."""
    names: list[str] = []
    for own in dict.fromkeys(tuple(row) for row in rows):
        for previous, name in zip((None, *own), own):
            if name not in names:
                names.insert(0 if previous is None else names.index(previous) + 1, name)
    return names


def _text_table(rows: Sequence[Mapping[str, Any]], differences: bool) -> TextTable:
    rows = [{**row, "ended": ended(row) or None} for row in rows]
    every = [name for name in _names(rows) if name.removeprefix("end_") not in get_args(End)]
    hidden = [name for name in LEFT_TO_THE_FILES if f"{name}_sem" in every]  # Without an error, it is a variant's.
    names = [name for name in every if not name.endswith("_sem") and name not in hidden]
    passes = [name for name in names if name.startswith(PASS_AT)]
    largest = [name for name in passes if all(name in row for row in rows)][-1:] or passes[-1:]
    names = [name for name in names if name not in passes or name in largest]
    names = [
        name
        for name in names
        if any(row.get(name) not in (None, 0 if name.endswith(("errors", "retries")) else None) for row in rows)
    ]
    facts = [n for n in names if n not in _ALWAYS_A_COLUMN and f"{n}_sem" not in every and "published_" not in n]
    shared = [name for name in facts if all(row.get(name) == rows[0].get(name) for row in rows)]
    labelled = ("model", "mode") if "setting" in names else ()
    columns = [name for name in names if name not in (*shared, *labelled)]
    for name in [name for name in columns if name.startswith("published_")]:
        columns.remove(name)
        beside = name.removeprefix("published_")
        columns.insert(columns.index(beside) + 1 if beside in columns else len(columns), name)
    return TextTable(
        ", ".join(f"{words(name)} {_text(rows[0], name, False).value}" for name in shared),
        {words(name): not any(isinstance(row.get(name), str) for row in rows) for name in columns},
        [[_text(row, name, differences) for name in columns] for row in rows],
        len(list(takewhile(lambda name: name not in _COUNTS and f"{name}_sem" not in every, columns))),
    )


def _text(row: Mapping[str, Any], name: str, difference: bool) -> TextCell:
    value, error = row.get(name), row.get(f"{name}_sem")
    if not isinstance(value, float):
        return TextCell("" if value is None else str(value))
    if error is None:
        return TextCell(percent(value) if is_share(name) else f"{value:g}")
    clear = difference and Difference(value, error, row["tasks"]).is_clear
    return TextCell(figure_text(name, value, "+" if difference else ""), f"± {figure_text(name, error)}", clear)


def figure_text(name: str, value: float, sign: str = "") -> str:
    return percent(value, 1, sign) if is_share(name) else number(value, 1 if name.endswith("tokens") else 3, sign)


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns the rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    names, text = _names(rows), io.StringIO()
    lines: list[Sequence[object]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows([_inert(cell) for cell in line] for line in lines)
    return text.getvalue()


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS) else cell
