"""Results by task, or by a column of the tasks' data."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from abbel_cli.core.metrics import as_text, task_text
from abbel_cli.core.records import Task
from abbel_cli.reporting.results import Point, Replicate, SummaryRow, task_sets_of
from abbel_cli.reporting.sources import Sources
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

EACH_TASK = "task"
_TASK_CHARACTERS = 60


def breakdown(folders: Sequence[Path], column: str, progress: Progress) -> list[SummaryRow]:
    """Returns a row for each setting, step and value of `column`, the least successful value first."""
    sources = Sources(folders, progress, transcripts=False)
    if not sources.tasks:
        raise UserError("\nError: ".join(sources.problems) or "--by needs an evaluation; run `abbel eval` first.")
    values = _values(sources.tasks, column)
    rows = []
    for task_set in task_sets_of(sources.evaluations):
        for point in (point for label in task_set.settings for point in task_set.points(label)):
            parts = [_row(part, column, value) for value, part in _split(point, values)]
            rows += sorted(parts, key=lambda row: (row.get("success", 0), row.get("reward", 0)))
    return rows


def _values(tasks: Mapping[bytes, Task], column: str) -> dict[bytes, str]:
    if column == EACH_TASK:  # The hash tells apart tasks that begin alike.
        return {key: f"{mask(task_text(task))[:_TASK_CHARACTERS]} [{key.hex()[:6]}]" for key, task in tasks.items()}
    columns = dict.fromkeys(name for task in tasks.values() for name in task)
    if column not in columns:
        raise UserError(f"The tasks have no column {column!r}; give --by one of {', '.join([EACH_TASK, *columns])}.")
    return {key: mask(as_text(task.get(column))) for key, task in tasks.items()}


def _split(point: Point, values: Mapping[bytes, str]) -> Iterator[tuple[str, Point]]:
    parts: dict[str, Point] = {}
    for weights, replicate in point.replicates.items():
        for key, episode in replicate.episodes.items():
            part = parts.setdefault(values[episode.result.task], replace(point, replicates={}))
            part.replicates.setdefault(weights, Replicate(replicate.seed)).episodes[key] = episode
    yield from sorted(parts.items())


def _row(part: Point, column: str, value: str) -> SummaryRow:
    """Returns the part's summary row. Baselines describe all the tasks, so they are left out."""
    row = {name: cell for name, cell in part.row().items() if name not in part.first.baselines}
    return {"setting": part.label, "step": part.step, f"task {column}" if column in row else column: value} | row
