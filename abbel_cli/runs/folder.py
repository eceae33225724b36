"""The run folder: its settings, its record of where it came from, and its logs."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from uuid import uuid4

from abbel_cli.agent.episode_files import episode_line
from abbel_cli.agent.records import Episode
from abbel_cli.errors import UserError
from abbel_cli.files import complete_lines, discard, flush, is_claimed, published, write_text
from abbel_cli.runs.checkpoints import Checkpoints
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.secrets import mask
from abbel_cli.settings.paths import relocated_values
from abbel_cli.settings.recipe import FORMAT_1_SETTINGS, RUN_MARKER, Recipe, load_recipe
from abbel_cli.settings.yaml_file import to_yaml

FORMAT = 2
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
        """Returns the format version, an id, package versions, the settings and the fingerprint."""
        manifest = read_manifest(self.path / RUN_MARKER)
        return upgraded(manifest, manifest.get("model"))

    def settings(self) -> dict[str, Any]:
        """Returns the recorded settings, with the paths that have moved along with the run corrected."""
        return relocated_values(self.info()["settings"], self.path)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(**self.info()["fingerprint"])

    def describe(self, settings: Mapping[str, Any], fingerprint: Fingerprint, anew: bool) -> None:
        """Writes `run.json`, and a copy of the user's code. Unless it begins `anew`, the run keeps its id."""
        origin = {"id": uuid4().hex, "packages": dict(_versions())} if anew else self.info()
        info = {**origin, "format": FORMAT, "fingerprint": asdict(fingerprint), "settings": settings}
        write_text(self.path / RUN_MARKER, json.dumps(info, indent=2))
        if anew:
            discard(self.path / "code")
        if files := [Path(file) for file in fingerprint.code if Path(file).is_absolute()]:
            root = os.path.commonpath([file.parent for file in files])
            for file in files:
                (copy := self.path / "code" / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                with published(copy) as draft:
                    draft.write_bytes(os.fsencode(mask(os.fsdecode(file.read_bytes()))))

    def write_recipe(self, values: Mapping[str, Any]) -> None:
        write_text(self.path / "recipe.yaml", to_yaml(dict(values)))

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in complete_lines(self.path / "metrics.jsonl")]

    def episode_files(self) -> dict[int, Path]:
        found = {re.fullmatch(r"step_(\d+)\.jsonl", file.name): file for file in self.path.glob("episodes/*")}
        return dict(sorted((int(match[1]), file) for match, file in found.items() if match))

    def log_step(self, metrics: Mapping[str, Any], episodes: Iterable[Episode], hold: bool = False) -> None:
        """Metrics on `hold` stay out of the log until `release` completes them."""
        (self.path / "episodes").mkdir(exist_ok=True)
        lines = "".join(map(episode_line, episodes))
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


def upgraded(record: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """Returns the record of a run, or of an evaluation's row, as today's format has it."""
    if "fingerprint" in record:
        return dict(record)
    settings = {name: value for name, value in record["settings"].items() if name != "weights"}
    kept = {name: value for name, value in record.items() if name not in ("data", "model")}
    fingerprint = asdict(Fingerprint.of_format_1(record["data"], weights))
    return {**kept, "settings": {**FORMAT_1_SETTINGS, **settings}, "fingerprint": fingerprint}


def _versions() -> Iterator[tuple[str, str]]:
    for package in _PACKAGES:
        try:
            yield package, version(package)
        except PackageNotFoundError:
            continue
