"""Paths among the settings: where relative ones start from, and where stored ones have moved to."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from abbel_cli.core.components import COMPONENTS
from abbel_cli.util.plugins import anchored, code_file

CODE_SETTINGS = ("env", *COMPONENTS)
_DATA_SETTINGS = ("data", "test_data", "corpus", "index", "warm_start_from", "trained_on")


def anchored_values(values: Mapping[str, Any], folder: Path, paths: Collection[str] = ()) -> dict[str, Any]:
    """Returns the values with the code, the data and the settings in `paths` found from `folder`."""
    found = dict(values)
    for name, value in values.items():
        if name == "test" and isinstance(value, Mapping):
            found[name] = anchored_values(value, folder, paths)
        elif name in CODE_SETTINGS and isinstance(value, str):
            found[name] = anchored(value, folder)
        elif name in (*_DATA_SETTINGS, *paths) and value and os.path.exists(folder / str(value)):  # noqa: PTH110
            found[name] = str((folder / str(value)).resolve())
    return found


def local_models(values: Mapping[str, Any]) -> list[str]:
    """Returns the settings that name a model to load here. A server knows its model by a name, not by a path."""
    models = [name for name in values if name in ("model", "encoder") or name.endswith("_model")]
    return [name for name in models if not values.get((name.removesuffix("model") or "base_") + "url")]


def relocated(stored: str, beside: Path) -> str:
    """Returns a stored path, or if it is gone, the place that it has in the project that now holds `beside`.

    The result is a guess. Its content must be checked against a fingerprint.
    """
    path = code_file(stored) or Path(stored)
    if not path.is_absolute() or os.path.exists(path):  # noqa: PTH110
        return stored
    for start in range(1, len(path.parts)):
        for folder in (beside, *beside.parents[:-1], Path.cwd()):
            if os.path.exists(moved := folder.joinpath(*path.parts[start:])):  # noqa: PTH110
                return f"{moved}:{stored.rpartition(':')[2]}" if code_file(stored) else str(moved)
    return stored


def relocated_values(values: Mapping[str, Any], run: Path) -> dict[str, Any]:
    moved = {name: relocated(value, run) for name, value in values.items() if isinstance(value, str)}
    test = {"test": relocated_values(values["test"], run)} if isinstance(values.get("test"), Mapping) else {}
    return {**values, **moved, **test}
