"""A recipe: an environment, and the values that override the schema's defaults."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from abbel_cli.envs.base import Environment
from abbel_cli.envs.registry import BUILT_IN, installed, load_environment
from abbel_cli.errors import UserError
from abbel_cli.plugins import anchored
from abbel_cli.settings.effects import idle_settings
from abbel_cli.settings.paths import anchored_values, local_models, relocated_values
from abbel_cli.settings.schema import EvalSettings, PlaySettings, TrainSettings
from abbel_cli.settings.yaml_file import read_yaml

RUN_MARKER = "run.json"
FORMAT_1_SETTINGS = {"call_limit": "paper"}
"""What runs and evaluations of format version 1 were played with, and do not record."""
_KEPT_AS_RECORDED = ("prompts", "call_limit", "template_date")
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"

Core = TypeVar("Core", bound=PlaySettings)
Model = TypeVar("Model", bound=BaseModel)


@dataclass(frozen=True)
class Setup(Generic[Core]):
    """Checked settings, abbel's and the environment's."""

    target: str
    env_class: type[Environment]
    settings: Core
    env_settings: BaseModel

    def values(self) -> dict[str, Any]:
        """Every setting, as a recipe file holds it."""
        own = self.env_settings.model_dump(mode="json")
        core = self.settings.model_dump(mode="json", exclude=set(own))
        return {"env": self.target, **own, **core}

    def user_code(self) -> list[Any]:
        """The environment and the grader, each as a class or a location."""
        grader = getattr(self.settings, "grader", None) or ""
        return [self.target if ":" in self.target else self.env_class, *([grader] if ":" in grader else [])]

    def addresses(self) -> list[str]:
        """The environment's settings that say where a service is. A job may continue with others."""
        return [name for name in type(self.env_settings).model_fields if name.endswith(("_url", "_key_env"))]

    def choosing(self, **values: Any) -> "Setup[Core]":
        return replace(self, settings=self.settings.model_copy(update=values))

    def environment(self) -> Environment:
        return self.env_class(self.env_settings)


@dataclass(frozen=True)
class Recipe:
    name: str
    target: str
    env_class: type[Environment]
    values: Mapping[str, Any] = field(default_factory=dict)
    test: Mapping[str, Any] = field(default_factory=dict)
    untrusted: frozenset[str] = frozenset()
    """Settings that run code or send a key, and that only a run folder names. It may be someone else's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values that apply where neither the recipe nor a flag gives one."""
    given: frozenset[str] = frozenset()
    """The settings that the user gave for this job, as flags or in a recipe file of their own."""

    def overridden(self, flags: Mapping[str, Any]) -> "Recipe":
        """The recipe under these flags. A grader's file is fixed to the folder that it was named from."""
        values = merge(self.values, anchored_values(flags, Path.cwd()))
        if values.get("model") != self.values.get("model") and "revision" not in flags:
            values.pop("revision", None)
        given = self.given
        if flags and given:  # A flag may switch off what the recipe sets up, such as its grader.
            core = {key: value for key, value in self.values.items() if key in TrainSettings.model_fields}
            with suppress(UserError):
                given &= frozenset(idle_settings(validate(TrainSettings, core)))
        return replace(self, values=values, untrusted=self.untrusted - flags.keys(), given=given | flags.keys())

    def continuing(self, recorded: Mapping[str, Any], also: Iterable[str] = ()) -> "Recipe":
        """Returns the recipe for adding to stored work: defaults that may since have changed stay as `recorded`."""
        former = self.env_class.former_defaults()
        kept = {name: recorded[name] for name in (*_KEPT_AS_RECORDED, *former, *also) if name in recorded}
        return replace(self, defaults=merge(self.defaults, former, kept))

    def check(self) -> None:
        """Name any mistake in the settings of training or of its test."""
        self.for_training()
        replace(self, untrusted=frozenset()).for_evaluation({})

    def for_training(self) -> Setup[TrainSettings]:
        return self._setup(TrainSettings, merge(self.env_class.defaults, self.defaults, self.values), self.untrusted)

    def test_values(self) -> dict[str, Any]:
        """What differs from training at test time."""
        own = {key: value for key, value in self.values.items() if key in self.env_class.Settings.model_fields}
        return merge(self.env_class.test_defaults(validate(self.env_class.Settings, own)), self.test)

    def for_evaluation(self, flags: Mapping[str, Any]) -> Setup[EvalSettings]:
        """Training's settings, then the test settings, then flags. The seed is not inherited, so runs share tasks."""
        only_training = TrainSettings.model_fields.keys() - EvalSettings.model_fields.keys()
        only_training |= {"seed", "wandb", "tensor_parallel", "compile", "call_limit"}
        own = self.env_class.Settings.model_fields
        base, trained = (
            {k: v for k, v in one.items() if k not in only_training} for one in (self.env_class.defaults, self.values)
        )
        test = self.overridden(
            {k: v for k, v in flags.items() if _is_required(self.env_class.Settings, k)}
        ).test_values()
        if merge(self.values, test, flags).get("split", "test") != "test" and "split" not in own:
            test = {name: value for name, value in test.items() if name not in own}  # They describe the test's tasks.
        return self._setup(
            EvalSettings, merge(base, self.defaults, trained, test, flags), self.untrusted - flags.keys()
        )

    def _setup(self, schema: type[Core], values: Mapping[str, Any], untrusted: frozenset[str]) -> Setup[Core]:
        own = self.env_class.Settings.model_fields
        for key in values:
            if key in untrusted and values[key]:
                raise UserError(
                    f"The run {self.name} sets {key} to {values[key]!r}; "
                    "pass --trust-code to allow that, or give the flag again."
                )
            if key not in own and key not in schema.model_fields:
                close = get_close_matches(str(key), [*own, *schema.model_fields], n=1)
                advice = f"did you mean {close[0]}?" if close else "--help lists the settings."
                raise UserError(f"There is no setting {key!r} here; {advice}")
        settings = validate(schema, {key: value for key, value in values.items() if key not in own})
        env_settings = validate(self.env_class.Settings, {key: value for key, value in values.items() if key in own})
        return Setup(self.target, self.env_class, settings, env_settings)


def _is_required(schema: type[BaseModel], key: str) -> bool:
    return key in schema.model_fields and schema.model_fields[key].is_required()


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.rglob("*.yaml"))}


def names_environment(text: str) -> bool:
    """Whether the text has the form of a TARGET."""
    return text in BUILT_IN or text in shipped_recipes() or text.endswith((".yaml", ".yml")) or ".py:" in text


def load_recipe(target: str, trust_code: bool = False, env: str | None = None) -> Recipe:
    """TARGET is an environment, a shipped recipe's name, a recipe file or a run folder.

    `env` is an environment that the command itself names; it takes the place of the file's.
    """
    path = _recipe_file(target, Path.cwd())
    if path is None:
        if ":" not in target and target not in BUILT_IN and target not in installed():
            names = [*installed(), *shipped_recipes()]
            close = get_close_matches(target, names, n=1)
            advice = f"did you mean {close[0]}?" if close else f"try {', '.join(installed())} or a recipe file."
            raise UserError(f"{target!r} is no environment, recipe or file; {advice}")
        env_class = _checked(load_environment(target))
        return Recipe(env_class.name, anchored(target, Path.cwd()), env_class)
    values, in_run = _read_with_parents(path, ()), (path.parent / RUN_MARKER).exists()
    foreign, home = in_run and not trust_code, path.resolve().parent
    values = relocated_values(values, home) if in_run else values
    named, test = values.pop("env", None), values.pop("test", None) or {}
    if not isinstance(named, str):
        raise UserError(f"{path} names no environment; add a line such as `env: combolock`.")
    if not isinstance(test, dict):
        raise UserError(f"`test` in {path} must hold settings, one `name: value` on each indented line.")
    if foreign and ":" in named and env is None:
        raise UserError(f"The run {path.parent} names the code {named}; pass --trust-code to run it.")
    named = anchored(env, Path.cwd()) if env else named
    env_class = _checked(load_environment(named))
    paths = [name for name, field in env_class.Settings.model_fields.items() if "Path" in str(field.annotation)]
    values, test = anchored_values(values, home, paths), anchored_values(test, home, paths)
    if in_run and not FORMAT_1_SETTINGS.keys() & values.keys():
        values, test = {**FORMAT_1_SETTINGS, **values}, {**FORMAT_1_SETTINGS, **test}
    written = () if in_run or home.is_relative_to(SHIPPED) else _read_file(path)
    given = [*values.items(), *test.items()] if foreign else []
    untrusted = [key for key, value in given if value and (_needs_trust(key, value) or env_class.runs_code(key, value))]
    name = home.name if in_run else path.stem
    return Recipe(name, named, env_class, values, test, frozenset(untrusted), given=frozenset(written))


def _needs_trust(key: str, value: Any) -> bool:
    return key == "on_checkpoint" or key.endswith("_key_env") or (key == "grader" and ":" in str(value))


def _recipe_file(target: str, folder: Path) -> Path | None:
    path = folder / Path(target).expanduser()
    if target in BUILT_IN or (":" in target and not path.exists()):
        return None
    if path.is_file() and path.suffix == ".py":
        raise UserError(f"Name the environment's class too, as in {target}:MyEnvironment.")
    if path.is_file():
        return path
    if path.suffix in (".yaml", ".yml"):
        raise UserError(f"There is no recipe file {target}; check the path.")
    return shipped_recipes().get(target) or (path / "recipe.yaml" if (path / RUN_MARKER).exists() else None)


def _read_file(path: Path) -> dict[str, Any]:
    values = _with_underscores(read_yaml(path), path)
    return (
        {**values, "test": _with_underscores(values["test"], path)} if isinstance(values.get("test"), dict) else values
    )


def _with_underscores(values: Mapping[Any, Any], path: Path) -> dict[str, Any]:
    """Returns the values under the schema's names, which a recipe may also spell as flags."""
    names = [str(key).removeprefix("--").replace("-", "_") for key in values]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"{path} sets {twice} twice; remove one.")
    return dict(zip(names, values.values()))


def _read_with_parents(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself; remove one `extends` from the circle.")
    values = _read_file(path)
    test = values["test"] if isinstance(values.get("test"), dict) else {}
    values = anchored_values(values, path.parent, local_models({**values, **test}))
    if (parent := values.pop("extends", None)) is None:
        return values
    parent_path = _recipe_file(str(parent), path.parent)
    if parent_path is None:
        raise UserError(f"{path} extends {parent!r}, which is no recipe; name a shipped recipe or a file.")
    return merge(_read_with_parents(parent_path, (*children, path.resolve())), values)


def _checked(env_class: type[Environment]) -> type[Environment]:
    taken = {"env", "test", "extends", "out", "json", *TrainSettings.model_fields, *EvalSettings.model_fields}
    if clash := (taken - {"split"}) & env_class.Settings.model_fields.keys():
        raise UserError(f"{env_class.__name__}'s setting {min(clash)!r} is also one of abbel's; rename it.")
    return env_class


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, key by key, inside sections too."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if nested else value
    return merged


def validate(schema: type[Model], values: Mapping[str, Any]) -> Model:
    """Check values against a schema, and put its first complaint as one sentence."""
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        raise UserError(f"The setting {name} has no default; pass --{name.replace('_', '-')}.")
    if problem["type"] == "extra_forbidden":
        raise UserError(f"There is no setting {name!r}; remove it, or correct its spelling.")
    if not name:
        raise UserError(f"{reason[0].upper()}{reason[1:]}.")
    shown = "" if isinstance(problem["input"], Mapping) else f" cannot be {str(problem['input'])[:60]!r}"
    raise UserError(f"The setting {name}{shown}: {reason[0].lower()}{reason[1:]}.")
