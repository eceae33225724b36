"""What a study consists of, from its recipe and its flags, and checked before any work."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from abbel_cli.core.components import with_components
from abbel_cli.core.schema import Settings, merge, panel_of, validate
from abbel_cli.core.settings import EvalSettings, PlaySettings, TrainSettings
from abbel_cli.evaluation.store import folder_name
from abbel_cli.runs.idle_settings import changed_among, idle_settings, refuse_idle
from abbel_cli.runs.recipe import Recipe
from abbel_cli.util.errors import UserError
from abbel_cli.util.sequences import combinations_of

_AFTER_THE_WARM_START = ("Algorithm", "Belief grading", "Checkpoints", "Logging")
_OF_THE_TEST = EvalSettings.model_fields.keys() - TrainSettings.model_fields.keys()
_GRPO_ONLY = ("steps", "tasks_per_step", "group_size", "lr", "kl_coef", "entropy_coef", "staleness")


class StudySection(Settings):
    """A recipe's `study`."""

    settings: dict[str, dict[str, Any]] = {}
    """Named alternatives, each with the values that it overrides."""
    vary: dict[str, list[Any]] = {}
    seeds: list[NonNegativeInt] = []
    test_vary: dict[str, list[Any]] = {}


@dataclass(frozen=True)
class Arm:
    """One setting of a study."""

    name: str
    recipe: Recipe

    def warm_start_key(self) -> str:
        """Returns text that is equal for arms that differ only in what follows their warm start."""
        setup = self.recipe.for_training()
        fields = type(setup.settings).model_fields
        later = {name for name, field in fields.items() if panel_of(field) in _AFTER_THE_WARM_START} - {"lora_alpha"}
        return json.dumps({name: value for name, value in setup.values().items() if name not in (*later, *_GRPO_ONLY)})


@dataclass(frozen=True)
class Design:
    name: str
    arms: list[Arm]
    seeds: list[int]
    test_vary: Mapping[str, Sequence[Any]]

    @property
    def is_served(self) -> bool:
        """Whether a hosted model plays, so that nothing is trained."""
        return any(arm.recipe.test.get("base_url") for arm in self.arms)


def design_study(
    recipes: Sequence[Recipe],
    flags: Mapping[str, Any],
    vary: Mapping[str, Sequence[Any]],
    seeds: Sequence[Any],
    test_vary: Mapping[str, Sequence[Any]],
    test: Mapping[str, Any] = {},
) -> Design:
    """Crosses the recipes, the named settings and all that is varied. A flag replaces the recipe's list of a name."""
    given = {"vary": vary, "test_vary": test_vary, **({"seeds": seeds} if seeds else {})}
    section = validate(StudySection, merge(recipes[0].study, given))
    vary = {name: listed for name, listed in section.vary.items() if name in vary or name not in flags}
    if name := min({"seed", *flags} & vary.keys(), default=None):
        raise UserError(f"--vary cannot take {name}, which {'--seeds' if name == 'seed' else 'a flag'} gives; drop it.")
    if name := next((name for name, listed in [*vary.items(), *section.test_vary.items()] if not listed), None):
        raise UserError(f"The study varies {name} over no values; list some.")
    arms = []
    for recipe, (label, own), chosen in product(recipes, (section.settings or {"": {}}).items(), combinations_of(vary)):
        changes = merge(own, flags, chosen)
        of_test = changes.keys() & (_OF_THE_TEST - recipe.env_class.Settings.model_fields.keys())
        tested = merge(recipe.test, test, changes.pop("test", {}), {name: changes.pop(name) for name in of_test})
        words = [f"{name}={Path(str(value)).name.rpartition(':')[2]}" for name, value in chosen.items()]
        name = "-".join(filter(None, [recipe.name if len(recipes) > 1 else "", label, *words])) or recipe.name
        changed = replace(recipe, test=tested, given=frozenset()).overridden(changes)
        arms.append(Arm(folder_name(name, {}), changed))
    design = Design(recipes[0].name, arms, list(dict.fromkeys(section.seeds)), section.test_vary)
    design = replace(design, arms=_without_idle_settings(design))
    for arm in design.arms:
        for chosen in combinations_of(design.test_vary):
            arm.recipe.for_evaluation(chosen)
    return design


def _without_idle_settings(design: Design) -> list[Arm]:
    """Drops each setting from the arms that it would not affect, and then the arms that repeat another."""
    distinct, idle, given, effective = dict[str, Arm](), dict[str, str](), set[str](), set[str]()
    for arm in design.arms:
        recipe = arm.recipe
        if recipe.untrusted:
            recipe.for_training()  # It names what needs --trust-code.
        if recipe.values.get("grader") and not _writes_beliefs(recipe):
            idle["grader"], given = "a mode with belief calls", given | (recipe.given & {"grader"})
            recipe = replace(recipe, values={**recipe.values, "grader": None})
        setup = recipe.for_evaluation({}) if design.is_served else recipe.for_training()
        own, changed = idle_settings(setup.settings), changed_among(recipe.given, setup.settings)
        idle, given, effective = idle | own, given | changed, effective | (changed - own.keys())
        kept = {name: value for name, value in recipe.values.items() if name not in own}
        effects = {name: value for name, value in setup.values().items() if name not in own}
        arm = Arm(arm.name, replace(recipe, values=kept, given=frozenset()))
        distinct.setdefault(json.dumps([effects, recipe.test], default=str), arm)
    refuse_idle(given - effective, idle)
    if len({arm.name for arm in distinct.values()}) < len(distinct):
        raise UserError("Two settings of the study would have one name; give them names under `study: settings:`.")
    return list(distinct.values())


def _writes_beliefs(recipe: Recipe) -> bool:
    values = {name: recipe.values[name] for name in ("mode", "belief_source") if name in recipe.values}
    settings = validate(with_components(PlaySettings, values), values)
    return settings.writes_beliefs and settings.belief_source == "policy"
