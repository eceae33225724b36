"""An evaluation folder. Episodes are appended as they end, so repeating a command plays only what is missing."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import ValidationError

from abbel_cli.agent.records import Episode
from abbel_cli.engines.receipts import Receipts
from abbel_cli.errors import UserError
from abbel_cli.evaluation.metrics import Figures, episode_figures, summarize
from abbel_cli.files import claimed, complete_lines, published, write_text
from abbel_cli.runs.folder import FORMAT, hashes, read_manifest, refuse_changed_data, refuse_changes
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


def read_episodes(file: Path) -> Iterator[Episode]:
    for number, line in enumerate(complete_lines(file), 1):
        try:
            yield Episode.model_validate_json(line)
        except ValidationError:
            raise UserError(f"{file}, line {number}, is not an episode; delete that line.") from None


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
        marker = folder / EVAL_MARKER
        self._manifest: dict[str, Any] = read_manifest(marker)["cells"] if marker.exists() else {}
        self.receipts = Receipts(folder / "replies.jsonl")
        self._cells: dict[str, Cell] = {}
        self._figures: dict[str, dict[int, Figures]] = defaultdict(dict)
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

    def missing(
        self, cell: Cell, settings: Mapping[str, Any], data: Sequence[Path], free: Sequence[str] = ()
    ) -> list[int]:
        """The task indices that a row still needs, those that ended in an error included. Writes nothing."""
        scored = {index for index, figures in self._figures[cell.key].items() if figures}
        if scored:
            before = self._manifest[cell.key]
            refuse_changes(self.folder, before["settings"], settings, [*FREE_TO_CHANGE, *free])
            refuse_changed_data(self.folder, before["data"], data)
        if max(scored, default=0) >= settings["episodes"]:
            raise UserError(
                f"{self.folder} already holds {max(scored) + 1} episodes; raise --episodes, or pass a new --out."
            )
        return [index for index in range(settings["episodes"]) if index not in scored]

    def begin(
        self, cell: Cell, settings: Mapping[str, Any], data: Sequence[Path], baselines: Mapping[str, float]
    ) -> None:
        """Record what a row is played with, before its first episode."""
        self._cells[cell.key] = cell
        self._manifest[cell.key] = {"settings": settings, "data": hashes(data), "baselines": baselines}
        write_text(self.folder / EVAL_MARKER, json.dumps({"format": FORMAT, "cells": self._manifest}, indent=2))
        file, figures = self.folder / "episodes.jsonl", self._figures[cell.key]
        if not hasattr(self, "_log") or not all(figures.values()):
            # Drop a line that a kill cut short, and this row's errors, which are about to be played again.
            retried = {index for index, one in figures.items() if not one}
            with published(file) as draft, draft.open("wb") as kept:
                kept.writelines(line for line in complete_lines(file) if not (retried and _is_error_of(line, cell)))
            self._figures[cell.key] = {index: one for index, one in figures.items() if one}
            if hasattr(self, "_log"):
                self._log.close()
            self._log = file.open("ab")

    def add(self, episode: Episode) -> None:
        self._log.write(episode.model_dump_json().encode() + b"\n")
        self._log.flush()
        self._count(episode)

    def _count(self, episode: Episode) -> None:
        cell = Cell.of(episode)
        self._cells.setdefault(cell.key, cell)
        self._figures[cell.key][episode.index] = episode_figures(episode)

    def row(self, cell: Cell) -> dict[str, Any]:
        about = {"env": cell.env, "model": cell.model, "run": cell.run, "step": cell.step, "mode": cell.mode}
        figures = (one for _, one in sorted(self._figures[cell.key].items()))
        return {**about, **cell.variant, **summarize(figures), **self._manifest.get(cell.key, {}).get("baselines", {})}

    def rows(self) -> list[dict[str, Any]]:
        cells = [cell for key, cell in self._cells.items() if self._figures[key]]
        order = {key: place for place, key in enumerate(self._manifest)}
        cells.sort(key=lambda cell: (cell.run or "", cell.step or 0, order.get(cell.key, 0)))
        return [self.row(cell) for cell in cells]

    def write_summary(self) -> None:
        write_text(self.folder / "summary.json", json.dumps(self.rows(), indent=2))


def _is_error_of(line: bytes, cell: Cell) -> bool:
    episode = Episode.model_validate_json(line)
    return episode.failed and Cell.of(episode).key == cell.key
