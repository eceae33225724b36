"""The run folder: its settings, its record of where it came from, and its logs."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from uuid import uuid4

from abbel_cli.agent.records import Episode
from abbel_cli.errors import UserError
from abbel_cli.files import complete_lines, flush, is_claimed, published, write_text
from abbel_cli.runs.checkpoints import Checkpoints
from abbel_cli.settings.recipe import RUN_MARKER, Recipe, load_recipe
from abbel_cli.settings.yaml_file import to_yaml

FORMAT = 1
_HELD = "unvalidated.json"
_PACKAGES = ("abbel", "torch", "transformers", "peft", "vllm", "flash-attn")


class Run:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    @classmethod
    def open(cls, path: Path) -> "Run":
        run = cls(path)
        if not run.exists:
            raise UserError(f"{path} is not a run folder; name the --out of an `abbel train`.")
        run.info()
        return run

    @classmethod
    def holding(cls, checkpoint: Path) -> tuple["Run | None", int | None]:
        """The run that a checkpoint folder lies in, and its step."""
        folder = checkpoint.resolve()
        run, step = cls(folder.parent.parent), re.fullmatch(r"step_(\d+)", folder.name)
        return (run, int(step[1])) if step and folder.parent.name == "checkpoints" and run.exists else (None, None)

    @property
    def is_training(self) -> bool:
        return is_claimed(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def exists(self) -> bool:
        return (self.path / RUN_MARKER).exists()

    def info(self) -> dict[str, Any]:
        """The format version, an id, the settings that the run began with, package versions and data hashes."""
        return read_manifest(self.path / RUN_MARKER)

    def create(self, settings: Mapping[str, Any], data: Sequence[Path], model_fingerprint: str) -> None:
        info = {"format": FORMAT, "id": uuid4().hex, "packages": dict(_versions()), "model": model_fingerprint}
        write_text(self.path / RUN_MARKER, json.dumps({**info, "data": hashes(data), "settings": settings}, indent=2))

    def write_recipe(self, values: Mapping[str, Any], code: Sequence[Path]) -> None:
        write_text(self.path / "recipe.yaml", to_yaml(dict(values)))
        for file in code:
            (self.path / "code").mkdir(exist_ok=True)
            if not (copy := self.path / "code" / file.name).exists():
                with published(copy) as draft:
                    shutil.copyfile(file, draft)

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in complete_lines(self.path / "metrics.jsonl")]

    def episode_files(self) -> dict[int, Path]:
        found = {re.fullmatch(r"step_(\d+)\.jsonl", file.name): file for file in self.path.glob("episodes/*")}
        return dict(sorted((int(match[1]), file) for match, file in found.items() if match))

    def log_step(self, metrics: Mapping[str, Any], episodes: Iterable[Episode], hold: bool = False) -> None:
        """Metrics on `hold` stay out of the log until `release` completes them."""
        (self.path / "episodes").mkdir(exist_ok=True)
        lines = "".join(f"{episode.model_dump_json()}\n" for episode in episodes)
        write_text(self.path / "episodes" / f"step_{metrics['step']}.jsonl", lines)
        if hold:
            write_text(self.path / _HELD, json.dumps(metrics))
        else:
            self._append(metrics)

    def held(self) -> dict[str, Any] | None:
        return json.loads(file.read_bytes()) if (file := self.path / _HELD).exists() else None

    def release(self, more: Mapping[str, Any]) -> dict[str, Any]:
        self._append(metrics := {**(self.held() or {}), **more})
        (self.path / _HELD).unlink()
        return metrics

    def _append(self, metrics: Mapping[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as log:
            log.write(json.dumps(metrics) + "\n")
        flush(self.path / "metrics.jsonl")

    def rewind(self, step: int) -> None:
        """Forget the logs of steps that no checkpoint holds. They will be trained again."""
        kept = [line for line in self.metrics() if line["step"] <= step]
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        if (held := self.held()) and (held["step"] != step or any(line["step"] == step for line in kept)):
            (self.path / _HELD).unlink()
        for number, file in self.episode_files().items():
            if number > step:
                file.unlink()

    def recipe(self, trust_code: bool = False, env: str | None = None) -> Recipe:
        return load_recipe(str(self.path / "recipe.yaml"), trust_code, env)


def read_manifest(file: Path) -> dict[str, Any]:
    try:
        manifest = json.loads(file.read_bytes())
        newer = manifest["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{file} was not written by abbel, or is damaged; use another folder.") from None
    if newer:
        raise UserError(f"{file.parent} has format version {manifest['format']}; upgrade abbel to open it.")
    return manifest


def refuse_changes(folder: Path, before: Mapping[str, Any], now: Mapping[str, Any], free: Iterable[str]) -> None:
    """Name the first setting that would change finished work. One that the folder predates is no change."""
    for name in sorted(before.keys() & now.keys() - set(free)):
        old, new = before[name], now[name]
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = ({f"{name}.{key}": value for key, value in section.items()} for section in (old, new))
            refuse_changes(folder, old, new, ())
        elif old != new:
            raise UserError(f"{folder} was started with {name} = {old!r}, not {new!r}; keep that, or pass a new --out.")


def hashes(files: Sequence[Path]) -> dict[str, str]:
    return {
        str(file.resolve()): _digest(file.resolve(), file.stat().st_size, file.stat().st_ctime_ns) for file in files
    }


@cache
def _digest(file: Path, *state: int) -> str:
    """A sweep asks once for each row, and a corpus may be many gigabytes."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def refuse_changed_data(folder: Path, before: Mapping[str, str], files: Sequence[Path]) -> None:
    now = hashes(files)
    if sorted(now.values()) != sorted(before.values()):
        changed = next((file for file, digest in now.items() if digest not in before.values()), "The data")
        raise UserError(f"{changed} has changed since {folder} began; restore it, or pass a new --out.")


def _versions() -> Iterator[tuple[str, str]]:
    for package in _PACKAGES:
        try:
            yield package, version(package)
        except PackageNotFoundError:
            continue
