"""Someone else's figures, from a CSV file, to show beside our own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from abbel_cli.reporting.results import SummaryRow, TaskSet
from abbel_cli.util.errors import UserError
from abbel_cli.util.readers import read_table

_KEYS = ("setting", "step", "env", "source")


@dataclass(frozen=True)
class Result:
    """One line of the file."""

    setting: str
    step: int | None
    env: str
    source: str
    cells: dict[str, float]
    """Its figures, and any settings of a variant."""

    def belongs_in(self, task_set: TaskSet) -> bool:
        variant = all(self.cells.get(name, value) == value for name, value in task_set.variant.items())
        return variant and self.env in ("", task_set.env) and self.setting in task_set.settings


@dataclass(frozen=True)
class Published:
    results: list[Result] = field(default_factory=list)

    def curve(self, task_set: TaskSet, label: str, name: str) -> dict[int | None, float]:
        curve: dict[int | None, float] = {}
        for result in self.results:
            value = result.cells.get(name) if result.setting == label and result.belongs_in(task_set) else None
            if value is not None and curve.setdefault(result.step, value) != value:
                raise UserError(f"--published gives {label} two values of {name} at step {result.step}; keep one.")
        return curve

    def beside(self, task_set: TaskSet, row: SummaryRow) -> SummaryRow:
        """Returns the row, with a `published_` column for each of its figures that the file has too."""
        names = [name for name in row if f"{name}_sem" in row]
        curves = {name: self.curve(task_set, row["setting"], name) for name in names}
        return row | {f"published_{name}": c[row["step"]] for name, c in curves.items() if row["step"] in c}

    def notes(self, task_sets: Sequence[TaskSet]) -> list[str]:
        """Returns the credit, and whatever has no counterpart in the report."""
        used = [result for result in self.results if any(map(result.belongs_in, task_sets))]
        known = {
            name for task_set in task_sets for point in task_set.last() for name in [*point.figures, *task_set.variant]
        }
        lists = {
            "Published figures are from": {result.source for result in used} - {""},
            "Published settings left out, as no setting here has their name:": (
                {result.setting for result in self.results} - {result.setting for result in used}
            ),
            "Published columns left out, as no figure here has their name:": (
                {name for result in used for name in result.cells} - known
            ),
        }
        return [f"{start} {', '.join(sorted(names))}." for start, names in lists.items() if names]


def read_published(file: Path) -> Published:
    rows = [(where, {name: cell.strip() for name, cell in row.items()}) for where, row in read_table(file, ["setting"])]
    if not any("setting" in row for _, row in rows):
        raise UserError(f"{file} must begin with column names, such as setting,step,regret, and hold a row.")
    numeric = {name for _, row in rows for name, cell in row.items() if any(map(str.isdigit, cell))}
    wanted = numeric.union(_KEYS)  # Any other column holds remarks.
    return Published([_result({n: c for n, c in row.items() if c and n in wanted}, where) for where, row in rows])


def _result(cells: dict[str, str], place: str) -> Result:
    setting, step, env, source = (cells.pop(name, "") for name in _KEYS)
    if not setting:
        raise UserError(f"{place}, names no setting; fill in that column on every line.")
    if step and not (_number(step, "step", place)).is_integer():
        raise UserError(f"{place}: step cannot be {step!r}; write a whole number.")
    figures = {name: _number(cell, name, place) for name, cell in cells.items()}
    if not 0 <= figures.get("success", 0) <= 1:
        raise UserError(f"{place}: success cannot be {cells['success']!r}; write a share, such as 0.75 or 75%.")
    return Result(setting, int(float(step)) if step else None, env, source, figures)


def _number(cell: str, name: str, place: str) -> float:
    try:
        value = float(cell.removesuffix("%")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise UserError(f"{place}: {name} cannot be {cell!r}; write a number such as 9.66, or leave the cell empty.")
    return value
