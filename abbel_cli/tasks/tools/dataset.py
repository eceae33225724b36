"""A tool environment's rows: where they come from, what each must hold, and how they are split."""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from abbel_cli import Task, UserError
from abbel_cli.tasks.aliases import cell_text, read_aliases
from abbel_cli.tasks.answers import terms
from abbel_cli.util.hashing import held_out

_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|[ct]sv|parquet|gz|txt|xlsx?)$", re.IGNORECASE)
SYSTEM_PROMPT = "chat_system_prompt"
"""The key under which a task keeps the system message of its row's chat."""
_OTHER_NAMES = {"question": ("prompt",), "answer": ("reward_model.ground_truth", "ground_truth", "solution")}
"""What TRL's and verl's datasets call the default columns."""
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str) -> str:
    """Returns a hub name as it is; a file or folder as an absolute path."""
    path = Path(source).expanduser()
    on_hub = _HUB_NAME.fullmatch(source) and not _FILE_NAME.search(source) and not path.exists()
    return source if on_hub else str(path.resolve())


def is_file(source: str) -> bool:
    return Path(source).is_absolute() and not Path(source).is_dir()


def files_of(source: str) -> list[Path]:
    path = Path(source)
    if not path.is_absolute():
        return []
    return sorted(file for file in path.rglob("*") if _FILE_NAME.search(file.name)) if path.is_dir() else [path]


def checked(rows: Iterable[tuple[str, Task]], question: str, answer: str | None) -> list[Task]:
    """Returns JSON-ready rows, with text in the question's column and a list of aliases in the answer's."""
    tasks = []
    for where, row in rows:
        task = to_jsonable_python(row, bytes_mode="base64", fallback=str)
        asked = _cell(task, question, where, "--question-column")
        if isinstance(asked, list) and asked and all(isinstance(one, dict) and "role" in one for one in asked):
            task[SYSTEM_PROMPT], asked = _from_chat(asked, question, where)
        task[question] = _question(asked, question, where)
        if answer:
            task[answer] = read_aliases(_cell(task, answer, where, "--answer-column"), answer, where)
        tasks.append(task)
    return tasks


def _cell(row: Task, column: str, where: str, flag: str) -> Any:
    found = column if column in row else next((name for name in row if name.lower() == column.lower()), None)
    if found is not None:
        return row[found]
    for path in (column, *_OTHER_NAMES.get(column, ())):
        with suppress(KeyError, TypeError):
            return reduce(getitem, path.split("."), row)
    raise UserError(f"{where} has no column {column!r}; name one of {', '.join(map(repr, row))} with {flag}.")


def _from_chat(messages: list[dict[str, Any]], column: str, where: str) -> tuple[str, str]:
    """Returns a chat's system prompt, and the rest as one text. Earlier exchanges are written out with their roles."""
    if messages[-1]["role"] != "user" or not all(isinstance(one.get("content"), str) for one in messages):
        raise UserError(f"{where} needs messages of text in {column!r} that end with the user's; leave out the reply.")
    rest = [one for one in messages if one["role"] != "system"]
    texts = [f"{one['role']}: {one['content']}" if len(rest) > 1 else one["content"] for one in rest]
    return "\n\n".join(one["content"] for one in messages if one["role"] == "system"), "\n\n".join(texts)


def _question(value: Any, column: str, where: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{where} has a {type(value).__name__} where {column!r} needs text; use a column of text.")
    if not (text := cell_text(value, where)):
        raise UserError(f"{where} has nothing in {column!r}; fill it in, or remove the row.")
    return text


def hold_out(tasks: list[Task], question: str, share: float) -> tuple[list[Task], list[Task]]:
    """Returns the rest, and a share chosen by the questions' text: a repeated question is never on both sides."""
    questions = {_key(task, question) for task in tasks}
    chosen = set(held_out(questions, math.ceil(round(share * len(questions), 6))))
    held = [task for task in tasks if _key(task, question) in chosen]
    return without(tasks, held, question), held


def without(tasks: list[Task], others: list[Task], question: str) -> list[Task]:
    """Returns the tasks whose question none of the others has, however it is typed."""
    asked = {terms(task[question]) for task in others}
    return [task for task in tasks if not asked or terms(task[question]) not in asked]


def _key(task: Task, question: str) -> str:
    return " ".join(task[question].split())
