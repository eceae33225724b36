"""Rich output. News goes to standard error, so that standard output holds the result alone."""

import json
import sys
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import nullcontext, redirect_stdout
from typing import Any, TypeVar

from rich import box
from rich import progress as bars
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from abbel_cli.cpu.allocator import keep_freed_memory
from abbel_cli.reporting.text_tables import TextTable, text_tables
from abbel_cli.util.interrupts import run_interruptibly
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

T = TypeVar("T")
_STEP_FIGURES = {
    "reward": "+.2f",
    "success": ".0%",
    "kl": ".4f",
    "val_reward": "+.2f",
    "tokens_per_s": ",.0f",
    "step_s": ".1f",
}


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
        shown = {
            name: format(metrics[name], form) for name, form in _STEP_FIGURES.items() if metrics.get(name) is not None
        }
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


def summary_tables(rows: Sequence[dict[str, Any]]) -> Group:
    """Returns an evaluation's rows as tables, without the breakdowns that `summary.json` has."""
    main = [{name: value for name, value in row.items() if not name.startswith(_BREAKDOWNS)} for row in rows]
    return Group(*(rich_table(table, "Mean ± standard error") for table in text_tables(main)))


def rich_table(source: TextTable, heading: str, most: int | None = None) -> Table:

    title = Text(printable(f"{heading}: {source.title}"), "table.title")
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, numeric in source.columns.items():
        table.add_column(Text(printable(name)), justify="right" if numeric else "left", overflow="fold")
    for row in source.rows[:most]:
        table.add_row(*(Text(printable(f"{c.value} {c.error}".rstrip()), "bold" if c.clear else "") for c in row))
    if hidden := len(source.rows) - table.row_count:
        table.caption = f"{hidden} more in comparisons.csv and in the page."
    return table


def facts_table(facts: Mapping[str, Any]) -> Table:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in facts.items():
        table.add_row(name, f"{value:,.{0 if abs(value) >= 100 else 3}f}" if isinstance(value, float) else str(value))
    return table
