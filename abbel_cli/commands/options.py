"""Turning settings classes into a command's flags. Values stay text until the schema checks them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from rich.markup import escape

from abbel_cli.core.components import WITH_SETTINGS, with_components
from abbel_cli.core.schema import panel_of
from abbel_cli.core.settings import EvalSettings, PlaySettings, TrainSettings
from abbel_cli.runs.recipe import Recipe, names_environment
from abbel_cli.util.errors import UserError, suggestion

Out = Annotated[Path | None, typer.Option(help="The folder to write to. Repeating the command continues it.")]
Json = Annotated[bool, typer.Option("--json", help="Print the result alone, as JSON.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run code and commands that only a run folder names.")]
Vary = Annotated[
    list[str] | None, typer.Option(metavar="NAME=A,B", help="Take each of these values; it may be repeated.")
]
_SWITCHES = ("--json", "--dry-run", "--trust-code", "--watch", "--human", "--help")


def app_for(
    function: Callable[..., None],
    *schemas: type[BaseModel],
    hide: Sequence[str] = (),
    defaults: Mapping[str, Any] = {},
    within: typer.Typer | None = None,
) -> typer.Typer:
    """Builds a command of the function's own parameters, and a flag for each setting. Those given arrive as `flags`."""
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "flags"]
    fields = {name: field for schema in schemas for name, field in schema.model_fields.items()}
    taken = {*hide, *(parameter.name for parameter in own)}
    fields = {name: field for name, field in fields.items() if name not in taken and not _is_section(field)}

    def command(context: typer.Context, **values: Any) -> None:
        if context.args:
            _refuse(context.args[0], [*fields, *(parameter.name for parameter in own)])
        flags = {name: _value(value, fields[name]) for name in fields if (value := values.pop(name)) is not None}
        function(**values, **({"flags": flags} if schemas else {}))

    context = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=typer.Context)
    parameters = [context, *own, *(_parameter(name, field, defaults) for name, field in fields.items())]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app = within or typer.Typer(add_completion=False)
    loose = {"allow_extra_args": True, "ignore_unknown_options": True} if schemas else {}
    app.command(function.__name__ if within else None, help=function.__doc__, context_settings=loose)(command)
    return app


def _refuse(argument: str, known: list[str]) -> None:
    if not argument.startswith("-"):
        raise UserError(f"Unexpected argument {argument!r}; --help shows the usage.")
    flag = argument.partition("=")[0]
    raise UserError(f"There is no setting {flag} here; {suggestion(flag, map(_flag, known), '--help lists them.')}")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _types(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from _types(member)
    elif get_origin(annotation) is Annotated:
        yield from _types(get_args(annotation)[0])
    else:
        yield annotation


def _is_section(field: FieldInfo) -> bool:
    """Returns whether the setting is nested, and so can be set only in a recipe."""
    kinds = [get_origin(kind) or kind for kind in _types(field.annotation)]
    return any(isinstance(kind, type) and issubclass(kind, BaseModel | Mapping) for kind in kinds)


def _value(given: Any, field: FieldInfo) -> Any:
    kinds = list(_types(field.annotation))
    if given == "null" and NoneType in kinds:
        return None
    listed = any((get_origin(kind) or kind) in (list, tuple, set) for kind in kinds)
    return given.split(",") if listed and ("," in given or len(set(kinds) - {NoneType}) == 1) else given


def _parameter(name: str, field: FieldInfo, defaults: Mapping[str, Any]) -> inspect.Parameter:
    kind = next(_types(field.annotation))
    default = defaults.get(name, None if field.is_required() else field.get_default(call_default_factory=True))
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    words = [field.description, f"One of: {', '.join(map(str, choices))}." if choices else ""]
    option = typer.Option(
        f"{_flag(name)}/--no-{_flag(name)[2:]}" if kind is bool else _flag(name),
        help=escape(" ".join(filter(None, [*words, "" if default is None else f"[default: {default}]"]))),
        metavar=None if kind is bool else {int: "N", float: "X", Path: "PATH"}.get(kind, "TEXT"),
        rich_help_panel=panel_of(field),
        show_default=False,
    )
    annotation = Annotated[(bool if kind is bool else str) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def positionals(args: Sequence[str]) -> list[str]:
    """Returns the arguments that are no flag's value, before the environment's own flags are known."""
    fields = {
        _flag(name): field for schema in (TrainSettings, EvalSettings) for name, field in schema.model_fields.items()
    }
    found, maybe, previous = [], [], ""
    for argument in args:
        is_switch = previous in _SWITCHES or previous.startswith("--no-")
        is_switch |= previous in fields and next(_types(fields[previous].annotation)) is bool
        is_value = previous.startswith("--") and "=" not in previous and not is_switch and not argument.startswith("--")
        if not is_value and not argument.startswith("-"):
            found.append(argument)
        elif (
            is_value
            and previous not in (*fields, "--out", "--ckpts", "--vary", "--test-vary")
            and names_environment(argument)
        ):
            maybe.append(argument)  # It may follow a switch of the environment's.
        previous = "" if is_value else argument
    return found or maybe[:1]


def value_of(flag: str, args: Sequence[str]) -> str | None:
    for argument, following in zip(args, [*args[1:], None]):
        if argument == flag or argument.startswith(f"{flag}="):
            return following if argument == flag else argument.partition("=")[2]
    return None


def schemas_for(base: type[PlaySettings], recipe: Recipe | None, args: Sequence[str]) -> list[type[BaseModel]]:
    """Returns abbel's settings with those of the mode, the grader and the environment that the command names."""
    named = {kind: name for kind in WITH_SETTINGS if (name := value_of(f"--{kind}", args))}
    return [recipe.schema(base, named), recipe.env_class.Settings] if recipe else [with_components(base, named)]


def variations(given: Sequence[str] | None) -> dict[str, list[str | None]]:
    """Reads flags of the form NAME=A,B."""
    found: dict[str, list[str | None]] = {}
    for text in given or ():
        name, _, listed = text.partition("=")
        if not (name and all(values := [value.strip() for value in listed.split(",")])):
            raise UserError(f"Cannot vary {text!r}; write a setting and its values, as in mode=abbel,window.")
        own = found.setdefault(name.strip().removeprefix("--").replace("-", "_"), [])
        own += [None if value == "null" else value for value in values]
    return found
