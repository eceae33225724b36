"""What a run or an evaluation was made from, by content, and the refusal to add to it from anything else."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from itertools import zip_longest
from pathlib import Path
from types import CodeType
from typing import Any

from abbel_cli.envs.base import Environment
from abbel_cli.envs.setup import Setup
from abbel_cli.runs.paths import local_models
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import file_hashes, same_weights, weights_hash
from abbel_cli.util.plugins import code_file, load_object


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
        """Hashes a job's inputs. `weights` and `template` are the hashes of the policy's, if it is local."""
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
        """Returns whether the setting is a path whose content is hashed here, so that the path does not matter."""
        if setting in self.models and Path(str(value)).is_absolute():
            return True
        path = str(code_file(value) or value) if isinstance(value, str) else ""
        return path.startswith("/") and any(f"{file}/".startswith(f"{path}/") for file in [*self.data, *self.code])

    def refuse_other(self, folder: Path, now: "Fingerprint", values: Mapping[str, Any]) -> None:
        """Raises a UserError that names the first thing whose content differs. `values` are today's settings."""
        weights = (name for name, digest in self.models.items() if not same_weights(digest, now.models.get(name, "")))
        changed = (
            self._changed_code(now)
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

    def is_like(self, other: "Fingerprint") -> bool:
        """Returns whether both have the same data, weights and template, and no file of code differs."""
        same = (self.models, self.template, list(self.data.values())) == (
            other.models,
            other.template,
            list(other.data.values()),
        )
        return same and not self.edited_code(other)

    def edited_code(self, now: "Fingerprint") -> str | None:
        """Returns a file that both use, and whose content differs."""
        names = {Path(file).name for file in self.code}
        return next((f for f, h in now.code.items() if Path(f).name in names and h not in self.code.values()), None)

    def _changed_code(self, now: "Fingerprint") -> str | None:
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
    if name == "env" and old.startswith("abbel_cli.") and new.startswith("abbel_cli."):
        return old.rpartition(":")[2] == new.rpartition(":")[2]
    if not (isinstance(old, str) and isinstance(new, str) and old.startswith("/")):
        return False
    if code_file(old):
        return old.rpartition(":")[2] == new.rpartition(":")[2] and content.covers(name, new)
    return content.covers(name, new) or (Path(old).name == Path(new).name and not Path(old).exists())


_OWN_PACKAGE = __name__.partition(".")[0]


def code_hashes(codes: Iterable[Any]) -> dict[str, str]:
    """Returns hashes of the code behind these classes, functions or locations, by file. abbel's own is left out.

    A file brings in those that it imports from its own folder or package. Code without a file, such as a notebook's,
    goes by its bytecode.
    """
    hashes: dict[str, str] = {}
    for code in codes:
        found = load_object(code) if isinstance(code, str) else code
        named = found if hasattr(found, "__qualname__") else type(found)
        module = sys.modules.get(named.__module__)
        file = Path(getattr(module, "__file__", None) or "")
        if named.__module__.partition(".")[0] == _OWN_PACKAGE and not (isinstance(code, str) and code_file(code)):
            continue
        if isinstance(code, str) and (given := code_file(code)):
            hashes |= file_hashes(_with_imports(given.resolve()))
        elif file.suffix == ".py" and file.is_file():
            hashes |= file_hashes(_with_imports(file.resolve()))
        else:
            parts = _live_parts(named, named.__module__, set())
            hashes[named.__qualname__] = hashlib.sha256(repr(list(parts)).encode()).hexdigest()
    return hashes


def _with_imports(file: Path) -> list[Path]:
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    package = file.relative_to(root).parts[0] if root != file.parent else None
    files = [file]
    for current in files:
        for folder, names in _imports(current, root, package, file.parent):
            for name in names:
                spec = PathFinder.find_spec(name, [str(folder)])
                if spec and str(spec.origin).endswith(".py") and Path(str(spec.origin)) not in files:
                    files.append(Path(str(spec.origin)))
                folder = folder / name
    return files


def _imports(file: Path, root: Path, package: str | None, home: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yields each name that the file imports, in parts, with the folder to look for it in."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                names = ".".join(filter(None, [getattr(node, "module", None), alias.name])).split(".")
                if level := getattr(node, "level", 0):
                    yield file.parents[min(level, len(file.parents)) - 1], names
                elif names[0] != _OWN_PACKAGE:
                    yield root if names[0] == package else home, names


def _live_parts(value: Any, module: str, seen: set[int]) -> Iterator[Any]:
    """Yields the constants and bytecode of a class or function, and of those of its module that it uses."""
    value = getattr(value, "__func__", None) or getattr(value, "function", value)
    if isinstance(value, str | int | float | bytes):
        yield value
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, *_live_parts(value.co_consts, module, seen))
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _live_parts(item, module, seen))
    elif getattr(value, "__module__", None) != module:
        yield getattr(value, "__qualname__", None)
    elif id(value) not in seen:
        seen.add(id(value))
        if inspect.isfunction(value):
            used = [value.__globals__.get(name) for name in _global_names(value.__code__)]
            yield from _live_parts((value.__code__, value.__defaults__, *filter(callable, used)), module, seen)
        elif inspect.isclass(value):
            members = (item for name, item in vars(value).items() if callable(item) or not name.startswith("_"))
            items = tuple(tuple(item) if isinstance(item, list) else item for item in members)
            yield from _live_parts((*value.__bases__, *items), module, seen)


def _global_names(code: CodeType) -> list[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for one in inner for name in _global_names(one))]
