"""PAPRIKA's game files, with their instances and prompts: reading them, and `abbel prepare-data games`."""

import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from string import Formatter
from typing import Annotated, Any
from urllib.request import urlopen

from pydantic import AfterValidator, BaseModel, Field, StringConstraints, ValidationError, field_validator

from abbel_cli.tasks.prepared import MANIFEST, open_prepared, preparing
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import open_bytes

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


class GamePrompts(BaseModel):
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
    prompts: GamePrompts
    splits: Mapping[str, list[Instance]]


def game_named_by(file: Path) -> str | None:
    """Returns the game that a file's name says, since nothing inside it does."""
    stem = re.sub("[^a-z]", "", file.stem.lower())
    named = [game for game in GAMES if game.replace("_", "") in stem]
    return named[0] if len(named) == 1 else None


def find_game(data: Path, game: str) -> Path:
    """Returns the game's file. `data` is that, or a folder that holds it, prepared or not."""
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
        prompts, found = GamePrompts.model_validate(values), _Splits.model_validate(values)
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


PAPRIKA = "https://raw.githubusercontent.com/tajwarfahim/paprika/8470461/llm_exploration/game/game_configs"


def prepare_games(source: Path | None, out: Path, progress: Progress) -> dict[str, dict[str, int]]:
    """Returns the size of each game's splits."""
    files = _local_files(source) if source else {}
    with preparing(out, "games") as draft:
        if not source:
            files = _download(draft.folder, progress)
        sizes = {}
        for game, file in files.items():
            sizes[game] = {split: len(rows) for split, rows in read_game(file, game).splits.items() if rows}
            if source:
                shutil.copyfile(file, draft.folder / f"{game}.json")
        for game in GAMES:
            if game not in files and (out / f"{game}.json").exists():
                shutil.copyfile(out / f"{game}.json", draft.folder / f"{game}.json")
        draft.facts["source"] = str(source.resolve()) if source else PAPRIKA
    return sizes


def _local_files(source: Path) -> dict[str, Path]:
    if not source.exists():
        raise UserError(f"There is no {source}; check the path after --from.")
    candidates = sorted(source.glob("[!.]*.[jJ][sS][oO][nN]")) if source.is_dir() else [source]
    files: dict[str, Path] = {}
    for game in GAMES:
        named = [file for file in candidates if game_named_by(file) == game]
        # PAPRIKA's own folder also has variants, such as wordle_modified.json.
        named = [file for file in named if file.stem == game] or named
        if len(named) > 1:
            raise UserError(f"Both {named[0]} and {named[1]} look like {game}; name the right one {game}.json.")
        files |= dict.fromkeys([game], named[0]) if named else {}
    if not files:
        raise UserError(f"{source} has no game's file; name each one after its game: {', '.join(GAMES)} (.json).")
    return files


def _download(folder: Path, progress: Progress) -> dict[str, Path]:
    files = {game: folder / f"{game}.json" for game in GAMES}
    progress.begin("Downloading", len(files))
    for file in files.values():
        try:
            with urlopen(url := f"{PAPRIKA}/{file.name}", timeout=60) as response:
                file.write_bytes(response.read())
        except (OSError, HTTPException) as error:
            raise UserError(f"Cannot download {url} ({first_line(error)}); pass a local copy with --from.") from None
        progress.advance()
    return files
