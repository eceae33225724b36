"""Which runs and evaluations are one setting, and what to call it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from abbel_cli.evaluation.store import FREE_TO_CHANGE
from abbel_cli.reporting.sources import Evaluation, Training
from abbel_cli.settings.schema import CHECKPOINTING

_SEED = re.compile(r"(?:[-_.]+(?:seed[-_=]?|s)|^seed[-_=]?)\d+(?=$|/)")
_NO_EFFECT = {*FREE_TO_CHANGE, *CHECKPOINTING, "seed", "steps", "weights", "eval_episodes"}
_SHOWN_CHARACTERS = 32


@dataclass(frozen=True)
class Identity:
    """What a run or an evaluation was done with, its seed aside, and the name that it suggests."""

    values: Mapping[str, Any]
    name: str

    @property
    def key(self) -> str:
        return json.dumps(self.values, sort_keys=True)


def training_identity(training: Training) -> Identity:
    return Identity(dict(_effective(training.settings)), _SEED.sub("", training.name))


def evaluation_identity(row: Evaluation, with_mode: bool) -> Identity:
    tested = {name: value for name, value in _effective(row.settings) if name not in ("env", *row.cell.variant)}
    if row.training:
        trained = training_identity(row.training)
        changed = {
            f"test.{name}": value
            for name, value in tested.items()
            if name not in ("model", "revision") and value != trained.values.get(name)
        }
        return Identity({**trained.values, **changed}, trained.name)
    if row.cell.run:  # Its training settings are out of reach, so its name has to stand for them.
        name = _SEED.sub("", row.cell.run)
        return Identity({**tested, "run": name}, name)
    model = Path(row.cell.model)
    name = f"{model.parent.parent.name}/{model.name}" if model.parent.name == "checkpoints" else model.name
    if row.in_run:  # Such as RUN/eval/untrained.
        name = row.folder.name
    return Identity({**tested, "model": row.cell.model}, f"{name}, {row.cell.mode}" if with_mode else name)


def _effective(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The settings that can change a result. A path that differs only in its seed suffix is the same setting."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{part}", inner) for part, inner in value.items())
        elif name == "base_url" and value:
            yield name, urlsplit(value).netloc.rpartition("@")[2]  # The rest may hold a key.
        elif name in ("model", "warm_start_from") and str(value).startswith("/"):
            yield name, _SEED.sub("", value)
        elif value is not None and name not in _NO_EFFECT and not name.endswith(("_url", "_key_env")):
            yield name, value


def labels(identities: Sequence[Identity]) -> dict[str, str]:
    """A distinct label for each key: the name that its members share, or else the settings that differ."""
    names: dict[str, set[str]] = defaultdict(set)
    values = {identity.key: identity.values for identity in identities}
    for identity in identities:
        names[identity.key].add(identity.name)
    rivals: dict[str, list[str]] = defaultdict(list)
    for key, suggested in names.items():
        rivals[min(suggested) if len(suggested) == 1 else ""].append(key)
    found: dict[str, str] = {}
    for name, keys in rivals.items():
        differing = _differing([values[key] for key in (keys if name else values)])
        for key in keys:
            details = ", ".join(f"{part}={_shown(values[key][part])}" for part in differing if part in values[key])
            fallback = "+".join(sorted(filter(None, names[key]))) or "run"
            found[key] = f"{name} ({details})" if name and details else name or details or fallback
    return _distinct(found)


def _differing(all_values: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for values in all_values for name in values)
    return [name for name in names if any(values.get(name) != all_values[0].get(name) for values in all_values)]


def _shown(value: Any) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"


def _distinct(found: Mapping[str, str]) -> dict[str, str]:
    times: dict[str, int] = defaultdict(int)
    distinct = {}
    for key, label in found.items():
        times[label] += 1
        distinct[key] = label if times[label] == 1 else f"{label} #{times[label]}"
    return distinct
