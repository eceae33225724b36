"""Finds all the user's code that a job depends on, and hashes it."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType
from typing import Any

from abbel_cli.hashing import file_hashes
from abbel_cli.plugins import code_file, load_object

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
