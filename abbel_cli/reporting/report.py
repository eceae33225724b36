"""One `abbel report`: folders in; tables, figures and a page out."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abbel_cli.core.diagnosis import diagnose, diagnose_training
from abbel_cli.reporting.charts import Chart, informative
from abbel_cli.reporting.headline import headline
from abbel_cli.reporting.horizons import families_of, horizon_charts
from abbel_cli.reporting.naming import distinct_labels, run_settings
from abbel_cli.reporting.page import render_page
from abbel_cli.reporting.published import Published, read_published
from abbel_cli.reporting.results import SummaryRow, TaskSet, task_sets_of
from abbel_cli.reporting.score_charts import score_charts, training_chart
from abbel_cli.reporting.sources import REPORT_MARKER, Sources
from abbel_cli.reporting.text_tables import as_csv, text_tables
from abbel_cli.reporting.token_charts import token_charts
from abbel_cli.reporting.transcripts import Pack, TranscriptGroup, fitting
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import atomic_write, lock_folder, read_manifest, write_text
from abbel_cli.util.progress import Progress

BREAKDOWN_FILE = "breakdown.csv"
_FORMATS = ("png", "pdf")
_DRAWN_EVEN_IF_FLAT = ("success_by_horizon", "success_by_cost")
_LEADING = (
    ("success_by_horizon", "success_by_step", "success", "reward_by_step", "training"),
    ("success_by_cost", "context_by_turn"),
)
"""The page opens with a figure of scores and one of costs: the first of each kind that is drawn."""


@dataclass(frozen=True)
class Report:
    headline: str
    """One sentence on what differs beyond its error."""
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
    families = list(families_of(task_sets))
    charts = [*horizon_charts(families), *score_charts(families, theirs), *token_charts(task_sets)]
    named = _by_file_name(informative([*charts, training_chart(list(sources.runs.values()))], _DRAWN_EVEN_IF_FLAT))
    _name_sources(task_sets, sources)
    groups = fitting(sources.groups, transcript_mb * 1e6)
    rows = [theirs.beside(task_set, row) for task_set in task_sets for row in task_set.rows()]
    notes = [*diagnose(rows).values(), *theirs.notes(task_sets), *_run_notes(sources), *_left_out(groups)]
    out = out or _default_out(folders)
    report = Report(
        headline=headline(families),
        rows=rows,
        comparisons=[row for task_set in task_sets for row in task_set.comparisons()],
        figures=list(named),
        notes=notes,
        problems=sources.problems,
        page=out / "report.html",
    )
    with lock_folder(out, REPORT_MARKER):
        _remove_old_files(out)
        write_text(out / REPORT_MARKER, json.dumps(report.record(), indent=2))
        write_text(out / "summary.csv", as_csv(report.rows))
        write_text(out / "comparisons.csv", as_csv(report.comparisons))
        _draw_all(named, task_sets, out, progress)
        content = {
            "title": _title(folders),
            "headline": report.headline,
            "counts": {
                "settings": len({row["setting"] for row in report.rows}),
                "episodes": sum(group.count for group in sources.groups),
            },
            "summary": text_tables(report.rows),
            "comparisons": text_tables(report.comparisons, differences=True),
            "notes": notes,
            "problems": report.problems,
        }
        figures = {name: (chart, _files(out, name)[0]) for name, chart in named.items()}
        firsts = [next((name for name in kind if name in named), None) for kind in _LEADING]
        leading = [figures.pop(name) for name in firsts if name]
        pieces = render_page(leading, list(figures.values()), groups, content)
        with atomic_write(report.page) as draft, draft.open("w", encoding="utf-8", errors="replace") as page:
            page.writelines(pieces)
    return report


def _name_sources(task_sets: Sequence[TaskSet], sources: Sources) -> None:
    """Names each group of transcripts as the tables do, with its seed or its folder where a setting has several."""
    origins: dict[str, dict[object, list[TranscriptGroup]]] = defaultdict(lambda: defaultdict(list))
    seeds: dict[object, object] = {}
    one_env = len({task_set.env for task_set in task_sets}) == 1
    for task_set in task_sets:
        tasks = task_set.title.removeprefix(task_set.env).removeprefix(", ") if one_env else task_set.title
        for label, row in task_set.evaluations:
            origin = (row.folder, row.row_id.run or row.row_id.model, str(row.row_id.variant))
            origins[f"{label} · {tasks}" if tasks else label][origin].append(row.group)
            seeds[origin] = (row.training or row).settings.get("seed")
    for label, runs in run_settings(list(sources.runs.values())).items():
        for run in runs:
            origins[f"{label} · training"][id(run)] = run.groups
            seeds[id(run)] = run.settings.get("seed")
    for name, found in origins.items():
        names = distinct_labels({key: f"{name} · seed {seeds[key]}" if len(found) > 1 else name for key in found})
        for key, groups in found.items():
            for group in groups:
                group.source = names[key]


def _run_notes(sources: Sources) -> Iterator[str]:
    evaluated = {id(row.training) for row in sources.evaluations}
    told: set[str] = set()
    for run in sources.runs.values():
        if run.metrics and id(run) not in evaluated:
            yield f"{run.name} has no evaluation yet; run `abbel eval --ckpts` on it for its scores."
        for symptom, text in diagnose_training(run.metrics).items():
            if symptom not in told:
                told.add(symptom)
                yield f"Training of {run.name}, step {run.metrics[-1]['step']}: {text}"
    if any(row.row_id.step == 0 and row.training and row.training.is_warmed for row in sources.evaluations):
        yield "Step 0 is the model after its warm start, so a gain over step 0 is GRPO's alone."


def _left_out(groups: Sequence[tuple[TranscriptGroup, list[Pack]]]) -> Iterator[str]:
    stored, packs = sum(group.count for group, _ in groups), [pack for _, packs in groups for pack in packs]
    shown, whole = (sum(len(pack.entries) for pack in some) for some in (packs, [p for p in packs if p.calls]))
    if whole < stored:
        yield (
            f"The page holds {shown:,} of {stored:,} episodes, {whole:,} of them with their prompts and raw replies; "
            "raise --transcript-mb for more."
        )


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


def _remove_old_files(out: Path) -> None:
    if (out / REPORT_MARKER).exists():
        (out / BREAKDOWN_FILE).unlink(missing_ok=True)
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
