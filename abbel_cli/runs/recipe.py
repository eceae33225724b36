"""A recipe: an environment, and the values that override the schema's defaults."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from abbel_cli.core.components import COMPONENTS, WITH_SETTINGS, user_settings, with_components
from abbel_cli.core.schema import merge, validate
from abbel_cli.core.settings import EvalSettings, TrainSettings
from abbel_cli.envs.base import Environment
from abbel_cli.envs.registry import BUILT_IN, installed, load_environment
from abbel_cli.envs.setup import Core, Setup
from abbel_cli.runs.idle_settings import idle_settings
from abbel_cli.runs.paths import anchored_values, local_models, relocated_values
from abbel_cli.util.errors import UserError, suggestion
from abbel_cli.util.plugins import anchored
from abbel_cli.util.yaml_file import read_yaml

RUN_MARKER = "run.json"
FORMAT_1_SETTINGS = {"call_limit": "paper", "tool_format": "tags"}
"""What runs and evaluations of format version 1 were played with, and do not record."""
_KEPT_AS_RECORDED = ("prompts", "call_limit", "template_date", "tool_format")
_PACKAGE = Path(__file__).parents[1]
SHIPPED = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "recipes"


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
    component_settings: frozenset[str] = frozenset()
    """Those of the user's own mode and grader. A job that does not use that component passes over them."""
    study: Mapping[str, Any] = field(default_factory=dict)
    """The section that only `abbel study` reads."""

    def overridden(self, flags: Mapping[str, Any]) -> "Recipe":
        """Returns the recipe under these flags. A file of code is fixed to the folder that it was named from."""
        values = merge(self.values, anchored_values(flags, Path.cwd()))
        if values.get("model") != self.values.get("model") and "revision" not in flags:
            values.pop("revision", None)
        given = self.given
        if flags and given:  # A flag may switch off what the recipe sets up, such as its grader.
            schema = self.schema(TrainSettings)
            core = {key: value for key, value in self._trusted(self.values).items() if key in schema.model_fields}
            with suppress(UserError):
                given &= frozenset(idle_settings(validate(schema, core)))
        untrusted, known = self.untrusted - flags.keys(), self.component_settings | _component_settings(flags)
        return replace(self, values=values, untrusted=untrusted, given=given | flags.keys(), component_settings=known)

    def schema(self, base: type[Core], flags: Mapping[str, Any] = {}) -> type[Core]:
        """Returns abbel's settings with those of the mode and the grader. It loads no code that is not trusted."""
        values = {**self.env_class.defaults, **self.values, **(self.test if base is EvalSettings else {})}
        schema = with_components(base, {**self._trusted(values), **flags})
        taken = {"env", "test", "extends", "out", "json", *schema.model_fields} - {"split"}
        if clash := taken & self.env_class.Settings.model_fields.keys():
            raise UserError(f"{self.env_class.__name__}'s setting {min(clash)!r} is also one of abbel's; rename it.")
        return schema

    def _trusted(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in self.untrusted}

    def continuing(self, recorded: Mapping[str, Any], also: Iterable[str] = ()) -> "Recipe":
        """Returns the recipe for adding to stored work: defaults that may since have changed stay as `recorded`."""
        former = self.env_class.former_defaults()
        kept = {name: recorded[name] for name in (*_KEPT_AS_RECORDED, *former, *also) if name in recorded}
        return replace(self, defaults=merge(self.defaults, former, kept))

    def check(self) -> None:
        """Names any mistake in the settings of training or of its test."""
        self.for_training()
        replace(self, untrusted=frozenset()).for_evaluation({})

    def for_training(self) -> Setup[TrainSettings]:
        return self._setup(TrainSettings, merge(self.env_class.defaults, self.defaults, self.values), self.untrusted)

    def test_values(self) -> dict[str, Any]:
        """Returns what differs from training at test time."""
        own = {key: value for key, value in self.values.items() if key in self.env_class.Settings.model_fields}
        return merge(self.env_class.test_defaults(validate(self.env_class.Settings, own)), self.test)

    def for_evaluation(self, flags: Mapping[str, Any]) -> Setup[EvalSettings]:
        """Merges training's settings, the test's and the flags. The seed is not inherited, so that runs share tasks."""
        flags = {**flags, **anchored_values({"mode": flags["mode"]}, Path.cwd())} if "mode" in flags else flags
        only_training = with_components(TrainSettings).model_fields.keys() - with_components(EvalSettings).model_fields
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

    def _setup(self, base: type[Core], values: Mapping[str, Any], untrusted: frozenset[str]) -> Setup[Core]:
        if key := min((key for key in untrusted if values.get(key)), default=None):
            raise UserError(
                f"The run {self.name} sets {key} to {values[key]!r}; "
                "pass --trust-code to allow that, or give the flag again."
            )
        own, schema = self.env_class.Settings.model_fields, self.schema(base, values)
        for key in values:
            if key not in own and key not in schema.model_fields and key not in self.component_settings:
                advice = suggestion(str(key), [*own, *schema.model_fields], "--help lists the settings.")
                raise UserError(f"There is no setting {key!r} here; {advice}")
        settings = validate(
            schema, {key: value for key, value in values.items() if key in schema.model_fields.keys() - own}
        )
        env_settings = validate(self.env_class.Settings, {key: value for key, value in values.items() if key in own})
        return Setup(self.target, self.env_class, settings, env_settings)


def _is_required(schema: type[BaseModel], key: str) -> bool:
    return key in schema.model_fields and schema.model_fields[key].is_required()


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.rglob("*.yaml"))}


def names_environment(text: str) -> bool:
    """Returns whether the text has the form of a TARGET."""
    return text in BUILT_IN or text in shipped_recipes() or text.endswith((".yaml", ".yml")) or ".py:" in text


def load_recipe(target: str, trust_code: bool = False, env: str | None = None) -> Recipe:
    """Loads an environment, a shipped recipe's name, a recipe file or a run folder.

    `env` is an environment that the command itself names; it takes the place of the file's.
    """
    path = _recipe_file(target, Path.cwd())
    if path is None:
        if ":" not in target and target not in BUILT_IN and target not in installed():
            names = [*installed(), *shipped_recipes()]
            advice = suggestion(target, names, f"try {', '.join(installed())} or a recipe file.")
            raise UserError(f"{target!r} is no environment, recipe or file; {advice}")
        env_class = load_environment(target)
        return Recipe(env_class.name, anchored(target, Path.cwd()), env_class)
    values, in_run = _read_with_parents(path, ()), (path.parent / RUN_MARKER).exists()
    foreign, home = in_run and not trust_code, path.resolve().parent
    values = relocated_values(values, home) if in_run else values
    named, test, study = values.pop("env", None), values.pop("test", None) or {}, values.pop("study", None) or {}
    if not isinstance(named, str):
        raise UserError(f"{path} names no environment; add a line such as `env: combolock`.")
    if section := next((name for name, one in (("test", test), ("study", study)) if not isinstance(one, dict)), None):
        raise UserError(f"`{section}` in {path} must hold settings, one `name: value` on each indented line.")
    if foreign and ":" in named and env is None:
        raise UserError(f"The run {path.parent} names the code {named}; pass --trust-code to run it.")
    if foreign and ":" in str(test.get("mode")):
        raise UserError(f"The run {path.parent} names the code {test['mode']}; pass --trust-code to run it.")
    named = anchored(env, Path.cwd()) if env else named
    env_class = load_environment(named)
    paths = [name for name, field in env_class.Settings.model_fields.items() if "Path" in str(field.annotation)]
    values, test = anchored_values(values, home, paths), anchored_values(test, home, paths)
    if in_run and not FORMAT_1_SETTINGS.keys() & values.keys():
        values, test = {**FORMAT_1_SETTINGS, **values}, {**FORMAT_1_SETTINGS, **test}
    written = () if in_run or home.is_relative_to(SHIPPED) else _read_file(path)
    given = [*values.items(), *test.items()] if foreign else []
    untrusted = [key for key, value in given if value and (_needs_trust(key, value) or env_class.runs_code(key, value))]
    name = home.name if in_run else path.stem
    # A run's code may not be trusted, so it is not asked for its settings.
    has_code = any(":" in str(values.get(kind)) for kind in WITH_SETTINGS)
    known = frozenset([*values, *test] if has_code else ()) if in_run else _component_settings(values)
    return Recipe(name, named, env_class, values, test, frozenset(untrusted), {}, frozenset(written), known, study)


def _component_settings(values: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(name for schema in user_settings(values) for name in schema.model_fields)


def _needs_trust(key: str, value: Any) -> bool:
    return key == "on_checkpoint" or key.endswith("_key_env") or (key in COMPONENTS and ":" in str(value))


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
