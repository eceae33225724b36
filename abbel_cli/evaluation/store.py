"""An evaluation folder. Episodes are appended as they end, so repeating a command plays only what is missing."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from abbel_cli.agent.episode_files import episode_line, read_episodes
from abbel_cli.agent.records import Episode
from abbel_cli.engines.receipts import Receipts
from abbel_cli.errors import UserError
from abbel_cli.evaluation.metrics import EpisodeResult, summarize
from abbel_cli.files import claimed, complete_lines, published, write_text
from abbel_cli.hashing import same_weights
from abbel_cli.runs.fingerprint import Fingerprint, refuse_changed_settings
from abbel_cli.runs.folder import FORMAT, Run, read_manifest, upgraded
from abbel_cli.seeds import derive_seed
from abbel_cli.settings.schema import EXECUTION

EVAL_MARKER = "eval.json"
FREE_TO_CHANGE = (
    *EXECUTION,
    *("episodes", "concurrency", "base_url", "api_key_env", "max_cost", "prices", "request_timeout"),
)


@dataclass(frozen=True)
class Cell:
    """What one summary row is about."""

    env: str
    model: str
    mode: str
    step: int | None = None
    run: str | None = None
    variant: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, episode: Episode) -> "Cell":
        return cls(episode.env, episode.model, episode.mode, episode.step, episode.run, episode.variant)

    @property
    def key(self) -> str:
        """A run's own name stands for its model, whose path may move with the run."""
        return json.dumps([self.env, self.run or self.model, self.mode, self.step, self.variant], sort_keys=True)

    def label(self, episode: Episode) -> None:
        episode.model, episode.step, episode.run, episode.variant = self.model, self.step, self.run, self.variant


def read_rows(folder: Path) -> dict[str, Any]:
    """Returns what `eval.json` records of each row, by its cell's key."""
    cells = read_manifest(folder / EVAL_MARKER)["cells"]
    return {key: upgraded(row, row["settings"].get("weights")) for key, row in cells.items()}


def folder_name(stem: str, flags: Mapping[str, Any], *also: str | None) -> str:
    """A name that the same settings always lead to, and others do not. `also` tells folders apart unseen."""
    parts = [stem, *(f"{name}={value}" for name, value in sorted(flags.items()) if name not in FREE_TO_CHANGE)]
    plain = re.sub(r"[^\w.=,-]+", "_", name := "-".join(parts))[:60]
    return plain if plain == name and not any(also) else f"{plain}-{derive_seed(name, *map(str, also)) % 16**6:06x}"


class EvalStore:
    """`eval.json` holds each row's settings, `episodes.jsonl` its episodes, and `summary.json` what they add up to.

    `replies.jsonl` holds every reply of a server, those of unfinished episodes included.
    """

    _log: BinaryIO

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest = read_rows(folder) if (folder / EVAL_MARKER).exists() else {}
        self._renamed: dict[str, str] = {}
        """Today's names of the runs and models whose episodes are stored under earlier ones."""
        self.receipts = Receipts(folder / "replies.jsonl")
        self._cells: dict[str, Cell] = {}
        self._results: dict[str, dict[int, EpisodeResult]] = defaultdict(dict)
        for episode in read_episodes(folder / "episodes.jsonl"):
            self._count(episode)

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["EvalStore"]:
        """Hold the folder for writing."""
        with claimed(folder, EVAL_MARKER):
            store = cls(folder)
            try:
                yield store
            finally:
                store.receipts.close()
                if hasattr(store, "_log"):
                    store._log.close()
                    store.write_summary()

    def stored_as(self, cell: Cell, weights: str | None, run: Run | None) -> Cell:
        """Returns the cell under the name that this folder knows its run or model by, which may since have changed."""
        name = cell.run or cell.model
        rows = {
            json.loads(key)[1]: row
            for key, row in self._manifest.items()
            if (json.loads(key)[3] is None) == (run is None)
        }
        if run:
            found = [stored for stored, row in rows.items() if row.get("run", {}).get("id") == run.info()["id"]]
            is_own = self.folder.resolve().parent == run.path / "eval" and len(rows) == 1
            found = found or [stored for stored, row in rows.items() if is_own and "run" not in row]
        else:
            recorded = {stored: row["fingerprint"]["models"].get("model") for stored, row in rows.items()}
            found = [stored for stored, old in recorded.items() if old and weights and same_weights(old, weights)]
            found = [stored for stored in found if not Path(stored).exists() and Path(stored).is_absolute()]
        if not found or name in found:
            return cell
        self._renamed[found[0]] = name
        return replace(cell, run=found[0]) if run else replace(cell, model=found[0])

    def recorded_settings(self, cell: Cell) -> dict[str, Any]:
        """Returns the row's settings. A new row gets those of another in its environment, but for the prompts."""
        if self._scored(cell.key):
            return self._manifest[cell.key]["settings"]
        other: dict[str, Any] = next((self._manifest[key]["settings"] for key in self._neighbours(cell)), {})
        return {name: value for name, value in other.items() if name != "prompts"}

    def _scored(self, key: str) -> set[int]:
        """Returns the task indices that a row has played. A row of nothing but faults is played again."""
        results = self._results.get(key, {})
        has_scores = any(one.end not in ("error", "fault") for one in results.values())
        return {index for index, one in results.items() if one.figures and has_scores}

    def _neighbours(self, cell: Cell) -> list[str]:
        return [key for key, other in self._cells.items() if other.env == cell.env and self._scored(key)]

    def missing(
        self, cell: Cell, settings: Mapping[str, Any], fingerprint: Fingerprint, free: Sequence[str] = ()
    ) -> list[int]:
        """Returns the task indices that a row still needs, those that an outage ended included. Writes nothing."""
        if scored := self._scored(cell.key):
            before = self._manifest[cell.key]
            refuse_changed_settings(self.folder, before["settings"], settings, [*FREE_TO_CHANGE, *free], fingerprint)
            Fingerprint(**before["fingerprint"]).refuse_other(self.folder, fingerprint, settings)
        if max(scored, default=0) >= settings["episodes"]:
            raise UserError(
                f"{self.folder} already holds {max(scored) + 1} episodes; raise --episodes, or pass a new --out."
            )
        missing = [index for index in range(settings["episodes"]) if index not in scored]
        for key in self._neighbours(cell) if missing else ():  # Rows of one table are there to be compared.
            other = Fingerprint(**self._manifest[key]["fingerprint"])
            other.refuse_other_scoring(self.folder, fingerprint, cell.env)
            Fingerprint(code=other.code, complete=False).refuse_other(self.folder, fingerprint, settings)
        return missing

    def begin(self, cell: Cell, record: Mapping[str, Any]) -> None:
        """Records what a row is played with, before its first episode."""
        self._cells[cell.key], self._manifest[cell.key] = cell, record
        write_text(self.folder / EVAL_MARKER, json.dumps({"format": FORMAT, "cells": self._manifest}, indent=2))
        file, results = self.folder / "episodes.jsonl", self._results[cell.key]
        if (retried := results.keys() - self._scored(cell.key)) or not hasattr(self, "_log"):
            # Drop a line that a kill cut short, and the episodes that are about to be played again.
            with published(file) as draft, draft.open("wb") as kept:
                kept.writelines(line for line in complete_lines(file) if not (retried and _is_of(line, cell, retried)))
            self._results[cell.key] = {index: one for index, one in results.items() if index not in retried}
            if hasattr(self, "_log"):
                self._log.close()
            self._log = file.open("ab")

    def add(self, episode: Episode) -> None:
        self._log.write(episode_line(episode).encode())
        self._log.flush()
        self._count(episode)

    def _count(self, episode: Episode) -> None:
        cell = Cell.of(episode)
        self._cells.setdefault(cell.key, cell)
        self._results[cell.key][episode.index] = EpisodeResult.of(episode)

    def row(self, cell: Cell) -> dict[str, Any]:
        model, run = (self._renamed.get(name or "", name) for name in (cell.model, cell.run))
        about = {"env": cell.env, "model": model, "run": run, "step": cell.step, "mode": cell.mode}
        figures = (one for _, one in sorted(self._results[cell.key].items()))
        return {**about, **cell.variant, **summarize(figures), **self._manifest.get(cell.key, {}).get("baselines", {})}

    def rows(self) -> list[dict[str, Any]]:
        cells = [cell for key, cell in self._cells.items() if self._results[key]]
        order = {key: place for place, key in enumerate(self._manifest)}
        cells.sort(key=lambda cell: (cell.run or "", cell.step or 0, order.get(cell.key, 0)))
        return [self.row(cell) for cell in cells]

    def failures(self) -> list[str]:
        """Returns the description of each episode's outage or fault."""
        return [one.error for results in self._results.values() for one in results.values() if one.error]

    def write_summary(self) -> None:
        write_text(self.folder / "summary.json", json.dumps(self.rows(), indent=2))


def _is_of(line: bytes, cell: Cell, indices: Collection[int]) -> bool:
    episode = Episode.model_validate_json(line)
    return episode.index in indices and Cell.of(episode).key == cell.key
