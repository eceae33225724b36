"""A typed function as a tool: how it is described to the agent, and how its arguments are read."""

import ast
import inspect
import json
import re
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any

from pydantic import ConfigDict, PydanticUserError, ValidationError, create_model
from pydantic_core import to_json

from abbel_cli import Task, UserError
from abbel_cli.util.concurrency import call

TASK_PARAMETER = "task"
_FENCED = re.compile(r"```(?:[\w+-]*[ \t]*\n|json)?((?:(?!```).)*)```", re.DOTALL)


class BadArguments(Exception):
    """The agent's mistake, in words for the agent."""


def name_of(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return name_of(function.func)
    return getattr(function, "__name__", type(function).__name__.lower())


def _literal(text: str) -> Any:
    """Returns the object or list that the text spells, in JSON or in Python; else None."""
    for parse in (partial(json.loads, strict=False), ast.literal_eval) if text.startswith(("{", "[")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(text)))
    return None


class Tool:
    """A function that the agent calls by writing its arguments between tags of its name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, name_of(function)
        if not callable(function) or not re.fullmatch(r"\w+", self.name):
            raise UserError(f"The tool {function!r} needs a name to use as its tag; define it with `def`.")
        bound = function.keywords if isinstance(function, partial) else {}
        try:
            parameters = inspect.signature(function, eval_str=True).parameters
            self.wants_task = TASK_PARAMETER in parameters
            self.parameters = [p for name, p in parameters.items() if name != TASK_PARAMETER and name not in bound]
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
        if len(self.parameters) == 1:
            only = self.parameters[0]
            inside = only.name if only.annotation in (str, only.empty) else str(only)
        else:
            inside = "{" + ", ".join(str(p).replace(p.name, json.dumps(p.name), 1) for p in self.parameters) + "}"
        return f"<{self.name}>{inside}</{self.name}>"

    @property
    def description(self) -> str:
        source = self.function.func if isinstance(self.function, partial) else self.function
        return f"{self.usage} {inspect.getdoc(source) or ''}".strip()

    def read(self, text: str) -> dict[str, Any]:
        """Returns the checked arguments, which may be a JSON object, or the plain value of the one that is needed."""
        text = fenced[1].strip() if (fenced := _FENCED.fullmatch(text)) else text
        try:
            checked = self._validate(text)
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

    async def run(self, arguments: dict[str, Any], task: Task) -> str:
        """Returns the result as text; anything but a string becomes JSON."""
        result = await call(self.function, **arguments, **({TASK_PARAMETER: deepcopy(task)} if self.wants_task else {}))
        return result if isinstance(result, str) else to_json(result, fallback=str, bytes_mode="base64").decode()
