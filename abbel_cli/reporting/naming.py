"""Which runs and evaluations are one setting, and what to call it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from abbel_cli.core.settings import CHECKPOINTING
from abbel_cli.evaluation.store import FREE_TO_CHANGE
from abbel_cli.reporting.sources import Evaluation, Training
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.util.hashing import sampled_part
from abbel_cli.util.plugins import code_file
from abbel_cli.util.sequences import grouped

_SEED = re.compile(r"(?:[-_.]+(?:seed[-_=]?|s)|^seed[-_=]?)\d+(?=$|/)")
_NO_EFFECT = {*FREE_TO_CHANGE, *CHECKPOINTING, "seed", "steps", "eval_episodes"}
_SHOWN_CHARACTERS = 32


@dataclass(frozen=True)
class Identity:
    """What a run or an evaluation was done with, its seed aside, and the name that it suggests."""

    values: Mapping[str, Any]
    name: str
    shown: Mapping[str, str] = field(default_factory=dict)
    """What a label shows in place of a hash."""

    @property
    def key(self) -> str:
        """The values as text. A null equals a setting that the record predates, but a test that lifts one differs."""
        given = {name: value for name, value in self.values.items() if value is not None or name.startswith("test.")}
        return json.dumps(given, sort_keys=True)


def training_identity(training: Training) -> Identity:
    values = dict(_effective(training.settings, training.fingerprint))
    model, own_seed = str(training.settings.get("model")), rf"[-_.]+seed[-_=]?{training.settings.get('seed')}(?=$|/)"
    if re.search(own_seed, model):  # Each seed of the experiment has a starting model of its own.
        values["model"] = re.sub(own_seed, "", model)
    return Identity(values, _SEED.sub("", training.name), _model_names(training.settings, training.fingerprint))


def run_settings(runs: Sequence[Training]) -> dict[str, list[Training]]:
    """Groups runs by the label of their training settings."""
    named = labels([training_identity(run) for run in runs])
    return grouped(runs, lambda run: named[training_identity(run).key])


def evaluation_identity(row: Evaluation, with_mode: bool) -> Identity:
    effective = _effective(row.settings, row.fingerprint)
    tested = {name: value for name, value in effective if name not in ("env", *row.variant)}
    if row.training:
        trained, known = training_identity(row.training), row.training.fingerprint
        for name, hashes in (("data_hashes", known.data), ("code_hashes", known.code)):
            tested[name] = [digest for digest in tested.get(name, []) if digest not in _short(hashes)] or None
        changed = {
            f"test.{name}": value
            for name, value in tested.items()
            if name not in ("model", "revision") and value != (None if "_hashes" in name else trained.values.get(name))
        }
        return replace(trained, values={**trained.values, **changed})
    if (
        row.row_id.run
    ):  # Format version 1 does not record its training settings here, so its name has to stand for them.
        name = _SEED.sub("", row.row_id.run)
        return Identity({**tested, "model": None, "run": name}, name)
    model = Path(row.row_id.model)
    name = f"{model.parent.parent.name}/{model.name}" if model.parent.name == "checkpoints" else model.name
    if row.in_run:  # Such as RUN/eval/untrained.
        name = row.folder.name
    return Identity(
        tested, f"{name}, {row.row_id.mode}" if with_mode else name, _model_names(row.settings, row.fingerprint)
    )


def _effective(settings: Mapping[str, Any], content: Fingerprint) -> Iterator[tuple[str, Any]]:
    """Yields the settings that can change a result. Code, data and weights go by their hashes, not their paths."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{name}.{part}", inner) for part, inner in value.items())
        elif name == "base_url" and value:
            yield name, urlsplit(value).netloc.rpartition("@")[2]  # The rest may hold a key.
        elif content.covers(name, value):
            what = sampled_part(content.models[name]) if name in content.models else None
            yield name, what or (value.rpartition(":")[2] if code_file(value) else "a file")
        elif name not in _NO_EFFECT and not name.endswith(("_url", "_key_env")):
            yield name, value
    yield from {
        "data_hashes": _short(content.data),
        "code_hashes": _short(content.code),
        "scoring": content.scoring,
    }.items()


def _short(hashes: Mapping[str, str]) -> list[str]:
    return [digest[:8] for digest in hashes.values()]


def _model_names(settings: Mapping[str, Any], content: Fingerprint) -> dict[str, str]:
    return {name: Path(str(settings.get(name))).name for name in content.models}


def labels(identities: Sequence[Identity]) -> dict[str, str]:
    """Returns a distinct label for each key: the name that its members share, or else the settings that differ."""
    names: dict[str, set[str]] = defaultdict(set)
    values = {identity.key: identity.values for identity in identities}
    shown = {identity.key: {**identity.values, **identity.shown} for identity in identities}
    for identity in identities:
        names[identity.key].add(identity.name)
    rivals: dict[str, list[str]] = defaultdict(list)
    for key, suggested in names.items():
        rivals[min(suggested) if len(suggested) == 1 else ""].append(key)
    found: dict[str, str] = {}
    for name, keys in rivals.items():
        differing = _differing([values[key] for key in (keys if name else values)])
        for key in keys:
            details = ", ".join(
                f"{part}={_shown(shown[key][part])}" for part in differing if _is_set(values[key], part)
            )
            fallback = "+".join(sorted(filter(None, names[key]))) or "run"
            found[key] = f"{name} ({details})" if name and details else name or details or fallback
    return distinct_labels(found)


def _differing(all_values: Sequence[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for values in all_values for name in values)
    return [name for name in names if len({(_is_set(v, name), str(v.get(name))) for v in all_values}) > 1]


def _is_set(values: Mapping[str, Any], name: str) -> bool:
    return values.get(name) is not None or (name in values and name.startswith("test."))


def _shown(value: Any) -> str:
    text = " ".join(str(value).split())
    return text if len(text) <= _SHOWN_CHARACTERS else f"…{text[-_SHOWN_CHARACTERS:]}"


def distinct_labels(found: Mapping[Any, str]) -> dict[Any, str]:
    """Numbers the labels that occur again."""
    times: dict[str, int] = defaultdict(int)
    distinct = {}
    for key, label in found.items():
        times[label] += 1
        distinct[key] = label if times[label] == 1 else f"{label} #{times[label]}"
    return distinct
