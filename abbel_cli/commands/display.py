"""Rich output. News goes to standard error, so that standard output holds the result alone."""

import json
import sys
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from textwrap import indent
from typing import Any, TypeVar

from rich import box
from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console, Group, JustifyMethod
from rich.table import Table
from rich.text import Text

from abbel_cli.cpu.allocator import keep_freed_memory
from abbel_cli.reporting.text_tables import TextTable, text_tables
from abbel_cli.util.interrupts import run_interruptibly
from abbel_cli.util.numbers import number, percent
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

T = TypeVar("T")
_STEP_FIGURES: dict[str, Callable[[float], str]] = {
    "reward": lambda value: number(value, 2, "+"),
    "success": lambda value: percent(value, 0),
    "kl": lambda value: number(value, 4),
    "entropy": number,
    "val_reward": lambda value: number(value, 2, "+"),
    "tokens_per_s": "{:,.0f}".format,
    "step_s": "{:.1f}".format,
}
_WORTH_SHOWING = {"parse_failures": 0.05, "cut_off_replies": 0.05, "end_overflow": 0.05, "tied_groups": 0.75}
"""Shares that a step's line shows from these values on."""


def console(stderr: bool = False) -> Console:
    """Returns a console that reads no markup. Piped output is plain and is not wrapped."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(file=stream, markup=False, emoji=False, highlight=False, width=width)


def printable(text: str) -> str:
    """Returns the text without secrets, and without control characters that could drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in mask(text))


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2, default=str))


class LiveProgress(Progress):
    """A live bar with the time left on a terminal; plain lines anywhere else."""

    def __init__(self) -> None:
        self.console = console(stderr=True)
        self.bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[count]}"),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.fields[figures]}", markup=False),
            console=self.console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=False,
            disable=not self.console.is_terminal,
        )
        self._phase = ""

    def note(self, text: str) -> None:
        self.console.print(printable(text), soft_wrap=True)

    def transcript(self, text: str) -> None:
        self.console.print(indent(printable(text), "  | "), style="dim", soft_wrap=True)

    def begin(self, phase: str, total: int | None = None, done: int = 0) -> None:
        for task in self.bar.task_ids:
            self.bar.remove_task(task)
        self.bar.add_task(phase, total=total, completed=done, figures="", count="")
        if self.bar.disable and phase != self._phase:
            self.note(f"{phase}…")
        self._phase = phase

    def advance(self, **figures: float) -> None:
        for task in self.bar.tasks:
            self.bar.update(task.id, advance=1, count=f"{task.completed + 1:.0f}/{task.total or '?'}")
        if figures:
            self.update(**figures)

    def update(self, **figures: float) -> None:
        shown = (
            f"{name.replace('_per_s', '/s')} {value:{',' if isinstance(value, int) else '.4g'}}"
            for name, value in figures.items()
        )
        for task in self.bar.tasks:
            self.bar.update(task.id, figures="  ".join(shown))

    def step(self, metrics: Mapping[str, float]) -> None:
        shown = {name: form(metrics[name]) for name, form in _STEP_FIGURES.items() if metrics.get(name) is not None}
        shown |= {n: percent(metrics[n], 0) for n, least in _WORTH_SHOWING.items() if (metrics.get(n) or 0) >= least}
        self.note("  ".join([f"step {metrics['step']}", *(f"{name} {value}" for name, value in shown.items())]))
        self.advance(reward=round(metrics["reward"], 2), tokens_per_s=round(metrics["tokens_per_s"]))


def run_live(job: Callable[[Progress], Coroutine[Any, Any, T]]) -> T:
    """Runs a job under the live display. Whatever libraries or environments print joins the news."""
    progress = LiveProgress()
    keep_freed_memory()
    with nullcontext() if progress.bar.disable else progress.bar, redirect_stdout(sys.stderr):
        return run_interruptibly(job(progress))


def run_plain(job: Callable[[Progress], T]) -> T:
    async def as_coroutine(progress: Progress) -> T:
        return job(progress)

    return run_live(as_coroutine)


_BREAKDOWNS = ("scored_", "em_")


def summary_tables(rows: Sequence[dict[str, Any]], heading: str = "Mean ± standard error") -> Group:
    """Returns an evaluation's rows as tables, without the breakdowns that `summary.json` has."""
    main = [{name: value for name, value in row.items() if not name.startswith(_BREAKDOWNS)} for row in rows]
    return Group(*(rich_table(table, heading) for table in text_tables(main)))


def rich_table(source: TextTable, heading: str, most: int | None = None) -> Group:
    """Returns a table, in several parts where it is wider than the terminal. Each part repeats the rows' names."""
    rows, names = source.rows[:most], list(source.columns)
    texts = [[printable(f"{cell.value} {cell.error}".rstrip()) for cell in row] for row in rows]
    widths = [3 + max(map(cell_len, column)) for column in zip(names, *texts)]
    leading, parts = list(range(source.row_names)), list[list[int]]()
    for column in range(source.row_names, len(names)):
        if not parts or sum(widths[place] for place in [*parts[-1], column]) > console().width:
            parts.append(leading.copy())
        parts[-1].append(column)
    tables = []
    for part in parts or [leading]:
        tables.append(table := Table(box=box.SIMPLE_HEAD, pad_edge=False))
        for place in part:
            justify: JustifyMethod = "right" if source.columns[names[place]] else "left"
            table.add_column(Text(printable(names[place])), justify=justify, overflow="fold")
        for row, text in zip(rows, texts):
            table.add_row(*(Text(text[place], "bold" if row[place].clear else "") for place in part))
    hidden = len(source.rows) - len(rows)
    more = [Text(f"{hidden:,} more in the report's CSV files.")] if hidden else []
    return Group(Text(printable(f"{heading}: {source.title}"), "table.title"), *tables, *more)


def facts_table(facts: Mapping[str, Any]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, number(value, 0 if abs(value) >= 100 else 3) if isinstance(value, float) else str(value))
    return table
