"""PAPRIKA's game files: the instances of one game, and the prompts of its agent, simulator and judge."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Formatter
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError, field_validator

from abbel_cli.data.prepared import MANIFEST, open_prepared
from abbel_cli.data.records import open_bytes
from abbel_cli.errors import UserError

GAMES = ("wordle", "mastermind", "twenty_questions", "guess_my_city", "customer_service", "murder_mystery")
DEFAULT_FOLDER = Path("data/games")
MAX_BYTES = 2**26
_SECRETS = {"wordle": ("[a-z]{5}", "five letters"), "mastermind": ("[0-9]{4}", "four digits")}


def _fillable(template: str) -> str:
    for _, name, form, conversion in Formatter().parse(template):
        if name not in (None, "env", "agent") or form or conversion:
            raise ValueError(f"it uses {{{name}}}, but may use only {{env}}, {{agent}}, and {{{{ for a brace")
    return template


Template = Annotated[str, AfterValidator(_fillable)]
Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


class Instance(BaseModel):
    env: Text
    """The secret."""
    agent: str
    """What the agent is told."""


class Prompts(BaseModel):
    agent: Template = Field(min_length=1)
    max_turns: int = Field(20, ge=1)
    env: Template | None = None
    env_optional_message: Template | None = None
    environment_default_response: Template | None = None
    judge_prompt_agent: Template | None = None
    judge_prompt_suffix: Template | None = None

    @field_validator("agent", "environment_default_response")
    @classmethod
    def _keeps_the_secret(cls, template: str | None) -> str | None:
        if any(name == "env" for _, name, _, _ in Formatter().parse(template or "")):
            raise ValueError("the agent reads it, and {env} is the secret")
        return template


class _Splits(BaseModel):
    train: list[Instance] = []
    eval: list[Instance] = Field(min_length=1)
    lmrl_gym: list[Instance] = Field([], alias="LMRL-Gym")


@dataclass(frozen=True)
class GameFile:
    prompts: Prompts
    splits: Mapping[str, list[Instance]]


def game_named_by(file: Path) -> str | None:
    """Nothing inside a file says which game it is."""
    stem = re.sub("[^a-z]", "", file.stem.lower())
    named = [game for game in GAMES if game.replace("_", "") in stem]
    return named[0] if len(named) == 1 else None


def find_game(data: Path, game: str) -> Path:
    """`data` is the game's file, or a folder that holds it, prepared or not."""
    if not data.is_dir():
        if not data.exists():
            raise UserError(f"There is no {data}; run `abbel prepare-data games`, or correct --data.")
        if (other := game_named_by(data)) not in (None, game):
            raise UserError(f"By its name, {data} is the game {other}, not {game}; pass another --data, or rename it.")
        return data
    if (data / MANIFEST).exists():
        open_prepared(data, "games")
    if not (file := data / f"{game}.json").is_file():
        raise UserError(f"{data} has no {file.name}; run `abbel prepare-data games`, or correct --data.")
    return file


def read_game(file: Path, game: str) -> GameFile:
    with open_bytes(file) as stream:
        if len(content := stream.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise UserError(f"{file} is over the 64 MiB limit for game files; is it the right file?")
        try:
            values = json.loads(content)
        except json.JSONDecodeError as error:
            raise UserError(f"{file}, line {error.lineno} is not valid JSON ({error.msg}); correct it.") from None
        except RecursionError:
            raise UserError(f"{file} nests too deeply to be a game; is it the right file?") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} is not a PAPRIKA game; it must be one JSON object, with keys such as eval and agent.")
    try:
        prompts, found = Prompts.model_validate(values), _Splits.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise _broken(file, problem["loc"], problem["msg"].removeprefix("Value error, ")) from None
    splits = {"train": found.train, "eval": found.eval, "LMRL-Gym": found.lmrl_gym}
    if game in _SECRETS:
        _normalize_secrets(file, splits, *_SECRETS[game])
    else:
        roles = {
            "env": (prompts.env, prompts.env_optional_message),
            "judge_prompt_agent": (prompts.judge_prompt_agent, prompts.judge_prompt_suffix),
        }
        for key, (system, reminder) in roles.items():
            if not system or "{env}" not in f"{system} {reminder}":
                raise _broken(file, (key,), f"{game} needs a prompt here, with {{env}} where the secret goes")
    return GameFile(prompts, splits)


def _normalize_secrets(file: Path, splits: Mapping[str, list[Instance]], pattern: str, meaning: str) -> None:
    for split, instances in splits.items():
        for place, instance in enumerate(instances):
            instance.env = instance.env.lower()
            if not re.fullmatch(pattern, instance.env):
                raise _broken(file, (split, place, "env"), f"{instance.env[:40]!r} is not {meaning}")


def _broken(file: Path, path: tuple[Any, ...], reason: str) -> UserError:
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return UserError(f"{file}, key {key}: {reason[0].lower()}{reason[1:]}; correct it.")
