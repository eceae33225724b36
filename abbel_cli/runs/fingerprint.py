"""What a run or an evaluation was made from, by content, and the refusal to add to it from anything else."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from abbel_cli.envs.base import Environment
from abbel_cli.errors import UserError
from abbel_cli.hashing import file_hashes, same_weights, weights_hash
from abbel_cli.plugins import code_file
from abbel_cli.runs.code import code_hashes
from abbel_cli.settings.paths import local_models
from abbel_cli.settings.recipe import Setup


@dataclass(frozen=True)
class Fingerprint:
    """Paths in it only serve to name what has changed."""

    data: dict[str, str] = field(default_factory=dict)
    """Hashes by file. Their order counts, so that training and test files cannot change places."""
    code: dict[str, str] = field(default_factory=dict)
    models: dict[str, str] = field(default_factory=dict)
    """Hashes of local weights, by the setting that names them."""
    template: str | None = None
    scoring: str = ""
    complete: bool = True
    """False for a record of format version 1, which lacks some of these."""

    @classmethod
    def of(
        cls,
        setup: Setup[Any],
        env: Environment,
        weights: str | None = None,
        template: str | None = None,
        more_data: Sequence[Path] = (),
    ) -> "Fingerprint":
        """`weights` and `template` are the hashes of the policy's, if it is local."""
        values = setup.values()
        models = {"model": weights} if weights else {}
        for name in set(local_models(values)) - {"model"}:
            if values[name] and (files := sorted(Path(str(values[name])).expanduser().glob("*.safetensors"))):
                models[name] = weights_hash(files)
        code = code_hashes(setup.user_code())
        return cls(file_hashes([*env.data_files(), *more_data]), code, models, template, env.scoring_rule())

    @classmethod
    def of_format_1(cls, files: Mapping[str, str], weights: str | None) -> "Fingerprint":
        code = {file: digest for file, digest in files.items() if file.endswith(".py")}
        data = {file: digest for file, digest in files.items() if file not in code}
        return cls(data, code, {"model": weights} if weights else {}, complete=False)

    def covers(self, setting: str, value: Any) -> bool:
        """Whether the setting is a path whose content is hashed here, so that the path itself does not matter."""
        if setting in self.models and Path(str(value)).is_absolute():
            return True
        path = str(code_file(value) or value) if isinstance(value, str) else ""
        return path.startswith("/") and any(f"{file}/".startswith(f"{path}/") for file in [*self.data, *self.code])

    def refuse_other(self, folder: Path, now: "Fingerprint", values: Mapping[str, Any]) -> None:
        """Raises a UserError that names the first thing whose content differs. `values` are today's settings."""
        weights = (name for name, digest in self.models.items() if not same_weights(digest, now.models.get(name, "")))
        changed = (
            self.changed_code(now)
            or self._changed_data(now)
            or next((f"The model {values.get(name)}" for name in weights), None)
            or (self.template not in (None, now.template) and f"The chat template or tokenizer of {values['model']}")
        )
        if changed:
            raise UserError(f"{changed} has changed since {folder} began; restore it, or pass a new --out.")

    def refuse_other_scoring(self, folder: Path, now: "Fingerprint", env: str) -> None:
        if self.scoring != now.scoring:
            way_back = ", or --matching published for the old rule" if now.scoring == "--matching value" else ""
            raise UserError(
                f"The scoring rule of {env} has changed since {folder} began (now: {now.scoring or 'the former'}), "
                f"and two rules must not meet in its results; pass a new --out{way_back}."
            )

    def changed_code(self, now: "Fingerprint") -> str | None:
        if set(self.code.values()) <= set(now.code.values()):
            return None
        return "The code in " + next((file for file, h in now.code.items() if h not in self.code.values()), "use")

    def _changed_data(self, now: "Fingerprint") -> str | None:
        later = iter(now.data.values())
        if not self.complete and all(digest in later for digest in self.data.values()):
            return None
        for digest, file in zip_longest(self.data.values(), now.data):
            if file is None or now.data[file] != digest:
                return f"The data in {file or 'use'}"
        return None


def refuse_changed_settings(
    folder: Path, before: Mapping[str, Any], now: Mapping[str, Any], free: Iterable[str], content: Fingerprint
) -> None:
    """Names the first setting that would change finished work. One that the folder predates is no change."""
    for name in sorted(before.keys() & now.keys() - set(free)):
        old, new = before[name], now[name]
        if isinstance(old, dict) and isinstance(new, dict):
            old, new = ({f"{name}.{key}": value for key, value in section.items()} for section in (old, new))
            refuse_changed_settings(folder, old, new, (), content)
        elif old != new and not _is_move(name, old, new, content):
            raise UserError(f"{folder} was started with {name} = {old!r}, not {new!r}; keep that, or pass a new --out.")


def _is_move(name: str, old: Any, new: Any, content: Fingerprint) -> bool:
    if not (isinstance(old, str) and isinstance(new, str) and old.startswith("/")):
        return False
    if code_file(old):
        return old.rpartition(":")[2] == new.rpartition(":")[2] and content.covers(name, new)
    return content.covers(name, new) or (Path(old).name == Path(new).name and not Path(old).exists())
