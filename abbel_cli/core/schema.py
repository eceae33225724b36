"""What every class of settings builds on: a field, the base class, merging and validation."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from abbel_cli.util.errors import UserError
from abbel_cli.util.urls import refuse_secrets

Model = TypeVar("Model", bound=BaseModel)


def option(default: Any, help: str, panel: str, **limits: Any) -> Any:
    """Returns a field, with the heading that its flag has in `--help`."""
    return Field(default, description=help, json_schema_extra={"panel": panel}, **limits)


def panel_of(field: FieldInfo) -> str:
    extra = field.json_schema_extra
    return str(extra.get("panel", "Environment")) if isinstance(extra, dict) else "Environment"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _no_secret_in_addresses(cls, values: Any) -> Any:
        """Refuses a secret, since settings are written to run folders and logs."""
        if isinstance(values, Mapping):
            refuse_secrets(values)
        return values


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Merges mappings key by key, inside sections too. Later layers win."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if nested else value
    return merged


def validate(schema: type[Model], values: Mapping[str, Any]) -> Model:
    """Checks values against a schema, and puts its first complaint as one sentence."""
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
