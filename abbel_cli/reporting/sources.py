"""Reading run and evaluation folders. Only JSON is read, so opening one runs none of its code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from abbel_cli.agent.episode_files import read_episodes
from abbel_cli.errors import UserError
from abbel_cli.evaluation.metrics import settled
from abbel_cli.evaluation.store import EVAL_MARKER, Cell, read_rows
from abbel_cli.progress import Progress
from abbel_cli.reporting.digest import Digest
from abbel_cli.reporting.grouping import grouped
from abbel_cli.reporting.transcripts import Shelf
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.folder import Run

REPORT_MARKER = "report.json"

TaskKey = tuple[int, int, bytes]
"""The evaluation's seed, the index and the task's hash. Episodes with equal keys played the same game."""


@dataclass(frozen=True)
class Training:
    name: str
    settings: dict[str, Any]
    fingerprint: Fingerprint
    id: str
    metrics: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, record: dict[str, Any]) -> "Training":
        return cls(name, record["settings"], Fingerprint(**record["fingerprint"]), record["id"])


@dataclass
class Evaluation:
    """One summary row of one folder."""

    folder: Path
    cell: Cell
    settings: dict[str, Any]
    fingerprint: Fingerprint
    baselines: dict[str, float]
    shelf: Shelf
    training: Training | None = None
    env_metrics: set[str] = field(default_factory=set)
    episodes: dict[TaskKey, Digest] = field(default_factory=dict)

    @property
    def in_run(self) -> bool:
        return _holder(self.folder) is not None


class Sources:
    """All that some folders hold. What cannot be read is named in `problems`, and the rest is kept."""

    def __init__(self, paths: Sequence[Path], progress: Progress) -> None:
        self.runs: dict[Path, Training] = {}
        self.evaluations: list[Evaluation] = []
        self.shelves: list[Shelf] = []
        self.problems: list[str] = []
        self._seen: set[Path] = set()
        progress.begin("Reading episodes", len(paths))
        for path in paths:
            with self._reading(path):
                self._read(path)
            progress.advance()
        self._find_runs()

    @contextmanager
    def _reading(self, path: Path) -> Iterator[None]:
        try:
            yield
        except UserError as problem:
            self.problems.append(str(problem))
        except OSError as error:
            self.problems.append(f"Cannot read {error.filename or path} ({error.strerror}); check its permissions.")
        except (ValueError, KeyError, TypeError, AttributeError):
            self.problems.append(f"{path} holds a damaged record; copy it again, or leave it out.")

    def _read(self, path: Path) -> None:
        if Run(path).exists:
            self._read_run(Run.open(path))
        elif (path / EVAL_MARKER).exists():
            self._read_evaluation(path.resolve())
        elif not (path / REPORT_MARKER).exists():  # `runs/*` also names an earlier report.
            holds_runs = path.is_dir() and any(Run(child).exists for child in path.iterdir())
            advice = f"name the runs in it, as in {path}/*" if holds_runs else "name the --out of a train or an eval"
            raise UserError(f"{path} is not a run or an evaluation folder; {advice}.")

    def _is_new(self, folder: Path) -> bool:
        new = folder not in self._seen
        self._seen.add(folder)
        return new

    def _read_run(self, run: Run) -> None:
        if not self._is_new(run.path):
            return
        self.runs[run.path] = training = _training(run)
        for marker in sorted(run.path.glob(f"eval/*/{EVAL_MARKER}")):
            with self._reading(marker.parent):
                self._read_evaluation(marker.parent)
        with self._reading(run.path / "metrics.jsonl"):
            training.metrics.extend([{**line, "step": int(line["step"])} for line in run.metrics()])
        for step, file in run.episode_files().items():
            shelf = Shelf(f"{run.name} · training", step, training=True)
            with self._reading(file):
                for episode in read_episodes(file):
                    shelf.add(episode)
                shelf.packs()
                self.shelves.append(shelf)

    def _read_evaluation(self, folder: Path) -> None:
        if not self._is_new(folder):
            return
        manifest = read_rows(folder)
        found: dict[str, Evaluation] = {}
        for episode in read_episodes(folder / "episodes.jsonl"):
            cell = Cell.of(episode)
            if (row := found.get(key := cell.key)) is None:
                shelf, record = Shelf(_source_name(folder, cell), cell.step), manifest[key]
                fingerprint = Fingerprint(**record["fingerprint"])
                row = found[key] = Evaluation(folder, cell, record["settings"], fingerprint, record["baselines"], shelf)
                row.training = Training.of(str(cell.run), record["run"]) if "run" in record else None
            digest = Digest.of(episode)
            row.episodes[row.settings["seed"], episode.index, digest.result.task] = digest
            row.env_metrics.update(episode.metrics)
            row.shelf.add(episode)
        rows = [found[key] for key in manifest if key in found]
        for row in rows:
            results = settled([one.result for one in row.episodes.values()])
            row.episodes = {key: replace(one, result=r) for (key, one), r in zip(row.episodes.items(), results)}
        run = _holder(folder)
        if run and run.path not in self.runs:
            self.runs[run.path] = _training(run)
        self.evaluations += rows
        self.shelves += [row.shelf for row in rows if row.shelf.packs()]

    def _find_runs(self) -> None:
        """Joins evaluations to their runs by id, or in format version 1, by where they lie and by name."""
        by_id = {run.id: run for run in self.runs.values()}
        rows = [row for row in self.evaluations if row.cell.run and not row.training]
        for row in self.evaluations:
            row.training = row.training and by_id.get(row.training.id, row.training)
        by_name = grouped(self.runs.values(), lambda run: run.name)
        for place, neighbours in grouped(rows, lambda row: row.folder.parent.parent).items():
            own, names = self.runs.get(place), {row.cell.run for row in neighbours}
            for row in neighbours:
                if own:
                    row.training = own if len(names) == 1 or row.cell.run == own.name else None
                elif len(named := by_name[row.cell.run or ""]) == 1:
                    row.training = named[0]


def _training(run: Run) -> Training:
    return Training.of(run.name, run.info())


def _holder(folder: Path) -> Run | None:
    run = Run(folder.parent.parent)
    return run if folder.parent.name == "eval" and run.exists else None


def _source_name(folder: Path, cell: Cell) -> str:
    run = _holder(folder)
    who = [run.name if run else cell.run] if cell.run else [cell.env, Path(cell.model).name, cell.mode]
    return " · ".join([*map(str, who), folder.name, *(f"{name}={value}" for name, value in cell.variant.items())])
