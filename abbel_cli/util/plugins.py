"""Loading the user's code, named as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import distributions
from itertools import islice
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.process import undo_after_call
from abbel_cli.util.tracebacks import describe_failure

_provided: ContextVar[dict[str, Any]] = ContextVar("provided")


def code_file(location: str) -> Path | None:
    """Returns the file that `file.py:name` names; None for any other text."""
    source = location.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def anchored(location: str, folder: Path) -> str:
    """Returns the location with its file, if it names one, made absolute from `folder`."""
    file = code_file(location)
    return f"{(folder / file).resolve()}:{location.rpartition(':')[2]}" if file else location


@contextmanager
def provided(code: Any) -> Iterator[str]:
    """Yields a location for a class or function of this process, which `load_object` finds until the block ends.

    Where the code is in a file or a package, a later command can load it from there too.
    """
    named = code if hasattr(code, "__qualname__") else type(code)
    module = sys.modules.get(named.__module__)
    file = Path(getattr(module, "__file__", None) or "")
    in_package = getattr(module, "__package__", None) and named.__module__ != "__main__"
    source = file.resolve() if file.suffix == ".py" and file.is_file() and not in_package else named.__module__
    location = f"{source}:{named.__qualname__}"
    token = _provided.set({**_provided.get({}), location: code})
    try:
        yield location
    finally:
        _provided.reset(token)


def load_object(location: str) -> Any:
    if location in _provided.get({}):
        return _provided.get()[location]
    source, _, name = location.rpartition(":")
    file = code_file(location)
    if not source or not name:
        raise UserError(f"{location!r} names no code; write file.py:name or module:name.")
    if "<" in name or (source == "__main__" and not hasattr(sys.modules[source], name)):
        raise UserError(f"{name} existed only in a Python session; move it to a file, and name that.")
    if file and not file.is_file():
        raise UserError(f"There is no file {file}; check the path in {location}.")
    try:
        module = _run_file(file.resolve()) if file else importlib.import_module(source)
    except AbbelError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise UserError(f"There is no module {source}; install it, or name a file as file.py:{name}.") from None
        raise UserError(f"{source} failed to load:\n{describe_failure(error)}") from None
    try:
        return attrgetter(name)(module)
    except AttributeError:
        raise UserError(f"{source} defines nothing called {name!r}; check the name after the colon.") from None


def _run_file(file: Path) -> ModuleType:
    content = file.read_bytes()
    name = f"{file.stem}_{derive_seed(str(file), content.hex()):x}"
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # The file may import its neighbours, as a script can.
        undo_after_call(sys.path.remove, str(file.parent))
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Not through the loader, whose cached bytecode misses an edit of equal length within the same second.
            exec(compile(content, file, "exec"), vars(sys.modules[name]))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def installed_versions(packages: Iterable[str]) -> dict[str, str]:
    return {name: found.version for name in packages for found in islice(distributions(name=name), 1)}
