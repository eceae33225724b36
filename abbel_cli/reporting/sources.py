"""Reads run and evaluation folders into each episode's numbers. Only JSON is read, so none of their code runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from abbel_cli.core.episode_files import read_episodes
from abbel_cli.core.metrics import EpisodeResult, Figures, settled
from abbel_cli.core.records import Call, Episode, Task
from abbel_cli.core.settings import EvalSettings
from abbel_cli.evaluation.store import RowId, read_rows
from abbel_cli.reporting.transcripts import TranscriptGroup
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.folder import EVAL_MARKER, Run
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.sequences import grouped

Curves = dict[str, dict[int, float]]


@dataclass(frozen=True, slots=True)
class EpisodeStats:
    result: EpisodeResult
    curves: Curves
    """Token counts by name, then by turn from 1. A turn that lacks the thing counted is absent."""
    horizon: int
    """The game's most turns; 0 where that is not known."""

    @property
    def figures(self) -> Figures:
        """The episode's figures; none after an outage."""
        return self.result.figures

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeStats":
        curves = {} if episode.failed else {**_call_curves(episode), **_belief_curves(episode)}
        return cls(EpisodeResult.of(episode), curves, episode.max_turns)


def _call_curves(episode: Episode) -> Curves:
    curves: Curves = defaultdict(lambda: defaultdict(float))
    for call in episode.calls:
        turn, thought = call.turn + 1, _reasoning_tokens(call)
        working = max(call.prompt_tokens + call.reply_tokens - episode.fixed_tokens, 0)
        curves["context"][turn] = max(curves["context"][turn], call.prompt_tokens)
        curves["memory"][turn] = max(curves["memory"][turn], working)
        curves["total"][turn] += working
        curves["reasoning"][turn] += thought
        curves[f"{call.kind}_reasoning"][turn] += thought
    return curves


def _reasoning_tokens(call: Call) -> float:
    """Returns what a server counted, or else the thought's share of the reply's characters."""
    if call.reasoning_tokens or not call.reply:
        return call.reasoning_tokens
    return call.reply_tokens * (1 - len(call.answer) / len(call.reply))


def _belief_curves(episode: Episode) -> Curves:
    """Returns the belief's tokens by turn, and the history's, estimated at the beliefs' tokens per character."""
    written = {number: turn for number, turn in enumerate(episode.turns, 1) if turn.belief is not None}
    tokens = sum(turn.belief_tokens for turn in written.values())
    if not tokens:
        return {}
    density = tokens / max(sum(len(turn.belief or "") for turn in written.values()), 1)
    characters = list(accumulate(len(turn.action or "") + len(turn.observation) for turn in episode.turns))
    belief = {number: float(turn.belief_tokens) for number, turn in written.items()}
    history = {number: characters[number - 1] * density for number in written}
    ratio = {number: belief[number] / history[number] for number in written if history[number]}
    return {"belief": belief, "history": history, "belief_ratio": ratio}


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
    groups: list[TranscriptGroup] = field(default_factory=list)

    @property
    def is_warmed(self) -> bool:
        return bool(self.settings.get("warm_start_steps"))

    @classmethod
    def of(cls, name: str, record: dict[str, Any]) -> "Training":
        return cls(name, record["settings"], Fingerprint(**record["fingerprint"]), record["id"])


@dataclass
class Evaluation:
    """One summary row of one folder."""

    folder: Path
    row_id: RowId
    settings: dict[str, Any]
    fingerprint: Fingerprint
    baselines: dict[str, float]
    group: TranscriptGroup
    training: Training | None = None
    keeps_history: bool = False
    env_metrics: set[str] = field(default_factory=set)
    episodes: dict[TaskKey, EpisodeStats] = field(default_factory=dict)

    @property
    def in_run(self) -> bool:
        return _holder(self.folder) is not None

    @property
    def variant(self) -> dict[str, Any]:
        """The part of its variant that describes the tasks. A varied mode or budget makes a setting instead."""
        variant = self.row_id.variant
        numbers = [name for name, value in variant.items() if is_number(value)]
        return {n: value for n, value in variant.items() if n not in EvalSettings.model_fields or numbers == [n]}


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


class Sources:
    """All that some folders hold. What cannot be read is named in `problems`, and the rest is kept."""

    def __init__(self, paths: Sequence[Path], progress: Progress, transcripts: bool = True) -> None:
        self.transcripts = transcripts
        self.tasks: dict[bytes, Task] = {}
        """The test tasks by their hashes, where transcripts are not kept."""
        self.runs: dict[Path, Training] = {}
        self.evaluations: list[Evaluation] = []
        self.groups: list[TranscriptGroup] = []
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
        except (ValueError, LookupError, TypeError, AttributeError):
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
        self.runs[run.path] = training = Training.of(run.name, run.info())
        for marker in sorted(run.path.glob(f"eval/*/{EVAL_MARKER}")):
            with self._reading(marker.parent):
                self._read_evaluation(marker.parent)
        with self._reading(run.path / "metrics.jsonl"):
            training.metrics.extend([{**line, "step": int(line["step"])} for line in run.metrics()])
        for step, file in run.episode_files().items() if self.transcripts else ():
            group = TranscriptGroup(step, training=True)
            with self._reading(file):
                for episode in read_episodes(file):
                    group.add(episode)
                group.packs()
                self.groups.append(group)
                training.groups.append(group)

    def _read_evaluation(self, folder: Path) -> None:
        if not self._is_new(folder):
            return
        manifest = read_rows(folder)
        found: dict[str, Evaluation] = {}
        for episode in read_episodes(folder / "episodes.jsonl"):
            row_id = RowId.of(episode)
            if (row := found.get(key := row_id.key)) is None:
                group, record = TranscriptGroup(row_id.step), manifest[key]
                fingerprint = Fingerprint(**record["fingerprint"])
                row = found[key] = Evaluation(
                    folder, row_id, record["settings"], fingerprint, record["baselines"], group
                )
                # Format version 1 does not record the mode's traits.
                row.keeps_history = record.get("keeps_history", row_id.mode in ("full", "full-beliefs", "both"))
                row.training = Training.of(str(row_id.run), record["run"]) if "run" in record else None
            digest = EpisodeStats.of(episode)
            row.episodes[row.settings["seed"], episode.index, digest.result.task] = digest
            row.env_metrics.update(episode.metrics)
            if self.transcripts:
                row.group.add(episode)
            else:
                self.tasks[digest.result.task] = episode.task
        rows = [found[key] for key in manifest if key in found]
        for row in rows:
            results = settled([one.result for one in row.episodes.values()])
            row.episodes = {key: replace(one, result=r) for (key, one), r in zip(row.episodes.items(), results)}
        run = _holder(folder)
        if run and run.path not in self.runs:
            self.runs[run.path] = Training.of(run.name, run.info())
        self.evaluations += rows
        self.groups += [row.group for row in rows if row.group.packs()]

    def _find_runs(self) -> None:
        """Joins evaluations to their runs by id, or in format version 1, by where they lie and by name."""
        by_id = {run.id: run for run in self.runs.values()}
        rows = [row for row in self.evaluations if row.row_id.run and not row.training]
        for row in self.evaluations:
            row.training = row.training and by_id.get(row.training.id, row.training)
        by_name = grouped(self.runs.values(), lambda run: run.name)
        for place, neighbours in grouped(rows, lambda row: row.folder.parent.parent).items():
            own, names = self.runs.get(place), {row.row_id.run for row in neighbours}
            for row in neighbours:
                if own:
                    row.training = own if len(names) == 1 or row.row_id.run == own.name else None
                elif len(named := by_name[row.row_id.run or ""]) == 1:
                    row.training = named[0]


def _holder(folder: Path) -> Run | None:
    run = Run(folder.parent.parent)
    return run if folder.parent.name == "eval" and run.exists else None
