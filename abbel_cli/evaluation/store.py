"""An evaluation folder. Episodes are appended as they end, so repeating a command plays only what is missing."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from abbel_cli.core.episode_files import episode_line, read_episodes
from abbel_cli.core.metrics import EpisodeResult, apart_from, summarize
from abbel_cli.core.records import Episode
from abbel_cli.core.settings import EXECUTION
from abbel_cli.engines.costs import ReplyCache
from abbel_cli.runs.fingerprint import Fingerprint, refuse_changed_settings
from abbel_cli.runs.folder import EVAL_MARKER, FORMAT, Run, upgraded
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import atomic_write, complete_lines, lock_folder, read_manifest, write_text
from abbel_cli.util.hashing import derive_seed, same_weights

FREE_TO_CHANGE = (
    *EXECUTION,
    *("episodes", "concurrency", "base_url", "api_key_env", "max_cost", "prices", "request_timeout"),
)


@dataclass(frozen=True)
class RowId:
    """What one summary row is about."""

    env: str
    model: str
    mode: str
    step: int | None = None
    run: str | None = None
    variant: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, episode: Episode) -> "RowId":
        return cls(episode.env, episode.model, episode.mode, episode.step, episode.run, episode.variant)

    @property
    def key(self) -> str:
        """The row's key, in which a run's name stands for its model, whose path may move with the run."""
        return json.dumps([self.env, self.run or self.model, self.mode, self.step, self.variant], sort_keys=True)

    def label(self, episode: Episode) -> None:
        episode.model, episode.step, episode.run, episode.variant = self.model, self.step, self.run, self.variant


def read_rows(folder: Path) -> dict[str, Any]:
    """Returns what `eval.json` records of each row, by its key."""
    cells = read_manifest(folder / EVAL_MARKER, FORMAT)["cells"]
    return {key: upgraded(row, row["settings"].get("weights")) for key, row in cells.items()}


def folder_name(stem: str, flags: Mapping[str, Any], *also: str | None) -> str:
    """Returns a name that the same settings always lead to, and others do not. `also` tells folders apart unseen."""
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
        self.reply_cache = ReplyCache(folder / "replies.jsonl")
        self._row_ids: dict[str, RowId] = {}
        self._results: dict[str, dict[int, EpisodeResult]] = defaultdict(dict)
        for episode in read_episodes(folder / "episodes.jsonl"):
            self._count(episode)

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["EvalStore"]:
        """Holds the folder for writing."""
        with lock_folder(folder, EVAL_MARKER):
            store = cls(folder)
            try:
                yield store
            finally:
                store.reply_cache.close()
                if hasattr(store, "_log"):
                    store._log.close()
                    store.write_summary()

    def stored_as(self, row_id: RowId, weights: str | None, run: Run | None) -> RowId:
        """Returns the row under the name that this folder knows its run or model by, which may since have changed."""
        name = row_id.run or row_id.model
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
            return row_id
        self._renamed[found[0]] = name
        return replace(row_id, run=found[0]) if run else replace(row_id, model=found[0])

    def recorded_settings(self, row_id: RowId) -> dict[str, Any]:
        """Returns the row's settings. A new row gets those of another in its environment, but for the prompts."""
        if self._scored(row_id.key):
            return self._manifest[row_id.key]["settings"]
        other: dict[str, Any] = next((self._manifest[key]["settings"] for key in self._neighbours(row_id)), {})
        return {name: value for name, value in other.items() if name != "prompts"}

    def _scored(self, key: str) -> set[int]:
        """Returns the task indices that a row has played. A row of nothing but faults is played again."""
        results = self._results.get(key, {})
        has_scores = any(one.end not in ("error", "fault") for one in results.values())
        return {index for index, one in results.items() if one.figures and has_scores}

    def _neighbours(self, row_id: RowId) -> list[str]:
        return [key for key, other in self._row_ids.items() if other.env == row_id.env and self._scored(key)]

    def missing(
        self, row_id: RowId, settings: Mapping[str, Any], fingerprint: Fingerprint, free: Sequence[str] = ()
    ) -> list[int]:
        """Returns the task indices that a row still needs, those that an outage ended included. Writes nothing."""
        if scored := self._scored(row_id.key):
            before = self._manifest[row_id.key]
            refuse_changed_settings(self.folder, before["settings"], settings, [*FREE_TO_CHANGE, *free], fingerprint)
            Fingerprint(**before["fingerprint"]).refuse_other(self.folder, fingerprint, settings)
        if max(scored, default=0) >= settings["episodes"]:
            raise UserError(
                f"{self.folder} already holds {max(scored) + 1} episodes; raise --episodes, or pass a new --out."
            )
        missing = [index for index in range(settings["episodes"]) if index not in scored]
        for key in self._neighbours(row_id) if missing else ():  # Rows of one table are there to be compared.
            other = Fingerprint(**self._manifest[key]["fingerprint"])
            other.refuse_other_scoring(self.folder, fingerprint, row_id.env)
            if file := other.edited_code(fingerprint):
                raise UserError(f"The code in {file} has changed since {self.folder} began; pass a new --out.")
        return missing

    def begin(self, row_id: RowId, record: Mapping[str, Any]) -> None:
        """Records what a row is played with, before its first episode."""
        self._row_ids[row_id.key], self._manifest[row_id.key] = row_id, record
        write_text(self.folder / EVAL_MARKER, json.dumps({"format": FORMAT, "cells": self._manifest}, indent=2))
        file, results = self.folder / "episodes.jsonl", self._results[row_id.key]
        if (retried := results.keys() - self._scored(row_id.key)) or not hasattr(self, "_log"):
            # Drop a line that a kill cut short, and the episodes that are about to be played again.
            with atomic_write(file) as draft, draft.open("wb") as kept:
                kept.writelines(
                    line for line in complete_lines(file) if not (retried and _is_of(line, row_id, retried))
                )
            self._results[row_id.key] = {index: one for index, one in results.items() if index not in retried}
            if hasattr(self, "_log"):
                self._log.close()
            self._log = file.open("ab")

    def add(self, episode: Episode) -> None:
        self._log.write(episode_line(episode).encode())
        self._log.flush()
        self._count(episode)

    def _count(self, episode: Episode) -> None:
        row_id = RowId.of(episode)
        self._row_ids.setdefault(row_id.key, row_id)
        self._results[row_id.key][episode.index] = EpisodeResult.of(episode)

    def row(self, row_id: RowId) -> dict[str, Any]:
        model, run = (self._renamed.get(name or "", name) for name in (row_id.model, row_id.run))
        about = {"env": row_id.env, "model": model, "run": run, "step": row_id.step, "mode": row_id.mode}
        figures = (one for _, one in sorted(self._results[row_id.key].items()))
        return {
            **about,
            **row_id.variant,
            **apart_from({name for other in self._row_ids.values() for name in other.variant}, summarize(figures)),
            **self._manifest.get(row_id.key, {}).get("baselines", {}),
        }

    def rows(self) -> list[dict[str, Any]]:
        cells = [row_id for key, row_id in self._row_ids.items() if self._results[key]]
        order = {key: place for place, key in enumerate(self._manifest)}
        cells.sort(key=lambda row_id: (row_id.run or "", row_id.step or 0, order.get(row_id.key, 0)))
        return [self.row(row_id) for row_id in cells]

    def failures(self) -> list[str]:
        """Returns the description of each episode's outage or fault."""
        return [one.error for results in self._results.values() for one in results.values() if one.error]

    def write_summary(self) -> None:
        write_text(self.folder / "summary.json", json.dumps(self.rows(), indent=2))


def _is_of(line: bytes, row_id: RowId, indices: Collection[int]) -> bool:
    episode = Episode.model_validate_json(line)
    return episode.index in indices and RowId.of(episode).key == row_id.key
