"""A typed function as a tool: how it is described to the agent, and how its arguments are read."""

import ast
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import cached_property, partial
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from abbel_cli import Task, UserError
from abbel_cli.core.messages import ToolSchema
from abbel_cli.util.concurrency import call

TASK_PARAMETER = "task"
_FENCED = re.compile(r"```(?:[\w+-]*[ \t]*\n|json)?((?:(?!```).)*)```", re.DOTALL)
_SECTION = re.compile(r"^(Args|Returns|Raises):$", re.MULTILINE)
_ARGUMENT = re.compile(r"^( +)(\w+)(?: \(.*?\))?: *(.*(?:\n\1 .*)*)", re.MULTILINE)


class EpisodeState(dict[str, Any]):
    """A dict that starts empty in each episode. A tool's parameter of this type receives it, unseen by the agent."""


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class BadArguments(Exception):
    """The agent's mistake, in words for the agent."""


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__.lower())


def _without_description(annotation: Any) -> tuple[Any, str]:
    """Splits `Annotated[kind, "text"]` into the two. Any other annotation stays as it is."""
    kind, *notes = get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
    text = " ".join(note for note in notes if isinstance(note, str))
    return kind if text else annotation, text


def _literal(text: str) -> Any:
    """Returns the object or list that the text spells, in JSON or in Python; else None."""
    for parse in (partial(json.loads, strict=False), ast.literal_eval) if text.startswith(("{", "[")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))
    return None


class Tool:
    """A function that the agent calls, natively or by writing its arguments between tags of its name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, name_of(function)
        if not callable(function) or not re.fullmatch(r"\w+", self.name):
            raise UserError(f"The tool {function!r} needs a name to use as its tag; define it with `def`.")
        bound = function.keywords if isinstance(function, partial) else {}
        try:
            parameters = inspect.signature(function, eval_str=True).parameters
            self.wants_task = TASK_PARAMETER in parameters
            self.wants_state = [name for name, p in parameters.items() if p.annotation is EpisodeState]
            hidden = {TASK_PARAMETER, *self.wants_state, *bound}
            self.parameters = [p for name, p in parameters.items() if name not in hidden]
            fields: dict[str, Any] = {f"field_{n}": self._field(p) for n, p in enumerate(self.parameters)}
            names = dict(zip(fields, (p.name for p in self.parameters)))
            config = ConfigDict(extra="forbid", alias_generator=names.__getitem__)
            self._arguments = create_model(self.name, __config__=config, **fields)
        except (NameError, PydanticUserError) as error:
            cause = str(error).partition(". ")[0]
            raise UserError(f"The tool {self.name} has a type that JSON cannot give ({cause}); change it.") from None

    def _field(self, parameter: inspect.Parameter) -> tuple[Any, Any]:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise UserError(f"The tool {self.name} takes {parameter}; give it ordinary named parameters.")
        kind = str if parameter.annotation is parameter.empty else parameter.annotation
        return kind, ... if parameter.default is parameter.empty else parameter.default

    @property
    def usage(self) -> str:
        shown = [p.replace(annotation=_without_description(p.annotation)[0]) for p in self.parameters]
        if len(shown) == 1:
            only = shown[0]
            inside = only.name if only.annotation in (str, only.empty) else str(only)
        else:
            inside = "{" + ", ".join(str(p).replace(p.name, json.dumps(p.name), 1) for p in shown) + "}"
        return f"<{self.name}>{inside}</{self.name}>"

    @property
    def _docstring(self) -> str:
        return inspect.getdoc(self.function.func if isinstance(self.function, partial) else self.function) or ""

    @property
    def description(self) -> str:
        described = [(p.name, _without_description(p.annotation)[1]) for p in self.parameters]
        return " ".join([self.usage, self._docstring, *(f"{name}: {text}" for name, text in described if text)]).strip()

    @cached_property
    def schema(self) -> ToolSchema:
        """The tool in OpenAI's form. Parameters are described by `Annotated`, or under the docstring's `Args:`."""
        try:
            parameters = self._arguments.model_json_schema(schema_generator=_WithoutTitles)
        except PydanticUserError:
            raise UserError(f"The tool {self.name} has a type that JSON Schema cannot describe; change it.") from None
        summary, *sections = _SECTION.split(self._docstring)
        arguments = dict(zip(sections[::2], sections[1::2])).get("Args", "")
        listed = {name: text for _, name, text in _ARGUMENT.findall(arguments)}
        for p in self.parameters:
            if text := _without_description(p.annotation)[1] or " ".join(listed.get(p.name, "").split()):
                parameters["properties"][p.name].setdefault("description", text)
        kept = {key: parameters[key] for key in ("type", "properties", "required", "$defs") if key in parameters}
        return {"type": "function", "function": {"name": self.name, "description": summary.strip(), "parameters": kept}}

    def read(self, text: str, native: bool = False) -> dict[str, Any]:
        """Returns the checked arguments: a JSON object, or between tags, the plain value of the one that is needed."""
        text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
        try:
            checked = self._arguments.model_validate_json(text or "{}") if native else self._validate(text)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "the arguments"
            raise BadArguments(f"Error in {where}: {problem['msg']}.") from None
        return {parameter.name: value for parameter, (_, value) in zip(self.parameters, checked)}

    def _validate(self, text: str) -> Any:
        needed = [p.name for p in self.parameters if p.default is p.empty] or [p.name for p in self.parameters[:1]]
        value, names = _literal(text), {parameter.name for parameter in self.parameters}
        if text in ("", "()"):
            return self._arguments.model_validate({})
        if len(needed) != 1:
            return self._arguments.model_validate_json(to_json(value) if isinstance(value, dict) else text)
        # With one parameter, an object that does not name it is that parameter's value.
        is_named = isinstance(value, dict) and (len(names) > 1 or bool(names & value.keys()))
        if is_named or (len(names) > 1 and value is None and re.match(r"""\{\s*["']""", text)):
            try:
                return self._arguments.model_validate_json(to_json(value) if is_named else text)
            except ValidationError:
                if len(names) > 1 or self.parameters[0].annotation in (str, inspect.Parameter.empty):
                    raise
        try:
            return self._arguments.model_validate({needed[0]: text})
        except ValidationError:
            if value is None:
                raise
        return self._arguments.model_validate_json(to_json({needed[0]: value}))

    async def run(self, arguments: dict[str, Any], task: Task, state: EpisodeState) -> str:
        """Returns the result as text; anything but a string becomes JSON."""
        hidden: dict[str, Any] = {TASK_PARAMETER: deepcopy(task)} if self.wants_task else {}
        result = await call(self.function, **arguments, **hidden, **dict.fromkeys(self.wants_state, state))
        return result if isinstance(result, str) else to_json(result, fallback=str, bytes_mode="base64").decode()
