"""Loading the user's code, named as `file.py:name` or `module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from abbel_cli.errors import AbbelError, UserError
from abbel_cli.seeds import derive_seed
from abbel_cli.tracebacks import describe_failure


def code_file(location: str) -> Path | None:
    """The file that `file.py:name` names; None for any other text."""
    source = location.rpartition(":")[0]
    return Path(source).expanduser() if source.endswith(".py") else None


def anchored(location: str, folder: Path) -> str:
    """The location with its file, if it names one, made absolute from `folder`."""
    file = code_file(location)
    return f"{(folder / file).resolve()}:{location.rpartition(':')[2]}" if file else location


def load_object(location: str) -> Any:
    source, _, name = location.rpartition(":")
    file = code_file(location)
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
    if not hasattr(module, name):
        raise UserError(f"{source} defines nothing called {name!r}; check the name after the colon.")
    return getattr(module, name)


def _run_file(file: Path) -> ModuleType:
    name = f"{file.stem}_{derive_seed(str(file), file.read_bytes().hex()):x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, file)
        assert spec and spec.loader
        if str(file.parent) not in sys.path:
            sys.path.append(str(file.parent))  # The file may import its neighbours, as a script can.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
