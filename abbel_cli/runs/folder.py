"""The run folder: its settings, its record of where it came from, and its logs."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any
from uuid import uuid4

from abbel_cli.core.episode_files import episode_line
from abbel_cli.core.records import Episode
from abbel_cli.runs.checkpoints import Checkpoints
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.paths import relocated_values
from abbel_cli.runs.recipe import FORMAT_1_SETTINGS, RUN_MARKER, Recipe, load_recipe
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import atomic_write, complete_lines, discard, flush, is_locked, read_manifest, write_text
from abbel_cli.util.plugins import installed_versions
from abbel_cli.util.secrets import mask
from abbel_cli.util.yaml_file import to_yaml

FORMAT = 2
_HELD = "unvalidated.json"
RECORDED_PACKAGES = ("abbel", "torch", "transformers", "peft", "vllm", "flash-attn")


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
        """Returns the run that a checkpoint folder lies in, and its step."""
        folder = checkpoint.resolve()
        run, step = cls(folder.parent.parent), re.fullmatch(r"step_(\d+)", folder.name)
        return (run, int(step[1])) if step and folder.parent.name == "checkpoints" and run.exists else (None, None)

    @property
    def is_training(self) -> bool:
        return is_locked(self.path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def exists(self) -> bool:
        return (self.path / RUN_MARKER).exists()

    def info(self) -> dict[str, Any]:
        """Returns the format version, an id, package versions, the settings and the fingerprint."""
        manifest = read_manifest(self.path / RUN_MARKER, FORMAT)
        return upgraded(manifest, manifest.get("model"))

    def settings(self) -> dict[str, Any]:
        """Returns the recorded settings, with the paths that have moved along with the run corrected."""
        return relocated_values(self.info()["settings"], self.path)

    def fingerprint(self) -> Fingerprint:
        return Fingerprint(**self.info()["fingerprint"])

    def describe(self, settings: Mapping[str, Any], fingerprint: Fingerprint, anew: bool) -> None:
        """Writes `run.json`, and a copy of the user's code. Unless it begins `anew`, the run keeps its id."""
        origin = {"id": uuid4().hex, "packages": installed_versions(RECORDED_PACKAGES)} if anew else self.info()
        info = {**origin, "format": FORMAT, "fingerprint": asdict(fingerprint), "settings": settings}
        write_text(self.path / RUN_MARKER, json.dumps(info, indent=2))
        if anew:
            discard(self.path / "code")
        if files := [Path(file) for file in fingerprint.code if Path(file).is_absolute()]:
            root = os.path.commonpath([file.parent for file in files])
            for file in files:
                (copy := self.path / "code" / file.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(copy) as draft:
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
        """Forgets the logs of steps that no checkpoint holds. They will be trained again."""
        kept = [line for line in self.metrics() if line["step"] <= step]
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        if (held := self.held()) and (held["step"] != step or any(line["step"] == step for line in kept)):
            (self.path / _HELD).unlink()
        for number, file in self.episode_files().items():
            if number > step:
                file.unlink()

    def recipe(self, trust_code: bool = False, env: str | None = None) -> Recipe:
        return load_recipe(str(self.path / "recipe.yaml"), trust_code, env)


def upgraded(record: Mapping[str, Any], weights: str | None) -> dict[str, Any]:
    """Returns the record of a run, or of an evaluation's row, as today's format has it."""
    if "fingerprint" in record:
        return dict(record)
    settings = {name: value for name, value in record["settings"].items() if name != "weights"}
    kept = {name: value for name, value in record.items() if name not in ("data", "model")}
    fingerprint = asdict(Fingerprint.of_format_1(record["data"], weights))
    return {**kept, "settings": {**FORMAT_1_SETTINGS, **settings}, "fingerprint": fingerprint}


def episode_files(path: Path) -> list[Path]:
    """Returns the transcripts of an evaluation folder or a run folder, or the one file named."""
    if path.is_file():
        return [path]
    if (path / EVAL_MARKER).exists():
        read_manifest(path / EVAL_MARKER, FORMAT)
        return list(path.glob("episodes.jsonl"))
    if Run(path).exists:
        return list(Run.open(path).episode_files().values())
    raise UserError(f"{path} holds no episodes; give --warm-start-from an evaluation, a run or an episodes file.")


EVAL_MARKER = "eval.json"
