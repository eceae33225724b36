"""One `abbel report`: folders in; tables, figures and a page out."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abbel_cli.core.diagnosis import diagnose
from abbel_cli.reporting.charts import Chart
from abbel_cli.reporting.page import fitting, render_page
from abbel_cli.reporting.published import Published, read_published
from abbel_cli.reporting.results import SummaryRow, TaskSet, task_sets_of
from abbel_cli.reporting.score_charts import score_charts, training_chart
from abbel_cli.reporting.sources import REPORT_MARKER, Sources
from abbel_cli.reporting.text_tables import as_csv, text_tables
from abbel_cli.reporting.token_charts import token_charts
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import atomic_write, lock_folder, read_manifest, write_text
from abbel_cli.util.progress import Progress

_FORMATS = ("png", "pdf")


@dataclass(frozen=True)
class Report:
    rows: list[SummaryRow]
    comparisons: list[SummaryRow]
    figures: list[str]
    """The stems of the files in `figures/`."""
    notes: list[str]
    problems: list[str]
    """What could not be read. It does not stop the rest."""
    page: Path

    def record(self) -> dict[str, Any]:
        return {"format": 1, **vars(self), "page": str(self.page)}


def write_report(
    folders: Sequence[Path], out: Path | None, published_csv: Path | None, transcript_mb: float, progress: Progress
) -> Report:
    theirs = read_published(published_csv) if published_csv else Published()
    sources = Sources(folders, progress)
    if not sources.groups:
        raise UserError("\nError: ".join(sources.problems) or "There are no episodes yet; train or evaluate first.")
    task_sets = task_sets_of(sources.evaluations)
    charts = [*score_charts(task_sets, theirs), *token_charts(task_sets), training_chart(list(sources.runs.values()))]
    named = _by_file_name([chart for chart in charts if chart.panels])
    packs = fitting(sources.groups, transcript_mb * 1e6)
    shown, stored = sum(len(pack.entries) for _, pack in packs), sum(group.count for group in sources.groups)
    rows = [theirs.beside(task_set, row) for task_set in task_sets for row in task_set.rows()]
    notes = [*diagnose(rows).values(), *theirs.notes(task_sets), *_unevaluated(sources)]
    if shown < stored:
        notes.append(f"The page's browser holds {shown:,} of {stored:,} episodes; raise --transcript-mb for more.")
    out = out or _default_out(folders)
    report = Report(
        rows=rows,
        comparisons=[row for task_set in task_sets for row in task_set.comparisons()],
        figures=list(named),
        notes=notes,
        problems=sources.problems,
        page=out / "report.html",
    )
    with lock_folder(out, REPORT_MARKER):
        _remove_old_figures(out)
        write_text(out / REPORT_MARKER, json.dumps(report.record(), indent=2))
        write_text(out / "summary.csv", as_csv(report.rows))
        write_text(out / "comparisons.csv", as_csv(report.comparisons))
        _draw_all(named, task_sets, out, progress)
        content = {
            "title": _title(folders),
            "counts": {"settings": len({row["setting"] for row in report.rows}), "episodes": stored},
            "summary": text_tables(report.rows),
            "comparisons": text_tables(report.comparisons, differences=True),
            "notes": notes,
            "problems": report.problems,
        }
        pieces = render_page([(chart, _files(out, name)[0]) for name, chart in named.items()], packs, content)
        with atomic_write(report.page) as draft, draft.open("w", encoding="utf-8", errors="replace") as page:
            page.writelines(pieces)
    return report


def _unevaluated(sources: Sources) -> list[str]:
    evaluated = {id(row.training) for row in sources.evaluations}
    return [
        f"{run.name} has no evaluation yet; run `abbel eval --ckpts` on it for its scores."
        for run in sources.runs.values()
        if run.metrics and id(run) not in evaluated
    ]


def _default_out(folders: Sequence[Path]) -> Path:
    return folders[0] / "report" if len(folders) == 1 else folders[0].resolve().parent / "report"


def _title(folders: Sequence[Path]) -> str:
    places = [folder.resolve() for folder in folders]
    return places[0].name if len(places) == 1 else f"{places[0].parent.name or 'Report'}, {len(places)} folders"


def _by_file_name(charts: Sequence[Chart]) -> dict[str, Chart]:
    """Gives each chart a file name. A chart may be named after an environment's metric, which can be any text."""
    named: dict[str, Chart] = {}
    for chart in charts:
        name = re.sub(r"[^a-z0-9]+", "_", chart.name.lower())[-80:]
        named[f"{name}_{len(named)}" if name in named else name] = chart
    return named


def _files(out: Path, name: str) -> list[Path]:
    return [out / "figures" / Path(f"{name}.{suffix}").name for suffix in _FORMATS]


def _remove_old_figures(out: Path) -> None:
    if (out / REPORT_MARKER).exists():
        for name in read_manifest(out / REPORT_MARKER, 1).get("figures", []):
            for file in _files(out, name):
                file.unlink(missing_ok=True)


def _draw_all(charts: dict[str, Chart], task_sets: Sequence[TaskSet], out: Path, progress: Progress) -> None:
    from abbel_cli.reporting.drawing import draw, looks

    trained = (
        [series.label for panel in charts["training"].panels for series in panel.series] if "training" in charts else []
    )
    styles = looks([point for task_set in task_sets for point in task_set.last()], trained)
    (out / "figures").mkdir(exist_ok=True)
    progress.begin("Drawing figures", len(charts))
    for name, chart in charts.items():
        draw(chart, styles, _files(out, name))
        progress.advance()
