"""Reads the right answers of a question from a dataset's cell."""

import ast
import math
import re
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

from abbel_cli.util.errors import UserError

_PLURAL_COLUMNS = ("answers", "golden_answers", "aliases", "answer_aliases")
_ITEM = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[-+]?\d[\d.]*(?:[eE][-+]?\d+)?)"""
_LIST = re.compile(rf"(?:array\()?\[\s*((?>{_ITEM}(?:\s*,\s*|\s+|(?=\])))*)\](?:,\s*dtype=[^)]*)?\)?", re.DOTALL)
_EXACT_INTEGERS = 2**53


def read_aliases(value: Any, column: str, where: str) -> list[str]:
    """Returns each distinct answer as text, and refuses a cell that has none.

    A table's cell may hold a list as JSON, pandas or NumPy write it, or under a plural name, with | between answers.
    """
    values = _listed(value, column.lower(), where)
    if any(isinstance(one, list | dict) for one in values):
        raise UserError(f"{where} has a nested answer; give one question a plain list of its aliases.")
    if not (aliases := [text for one in values if (text := cell_text(one, where))]):
        raise UserError(f"{where} has no answer in {column!r}; write one, or remove the row.")
    return list(dict.fromkeys(aliases))


def cell_text(value: Any, where: str) -> str:
    """Returns a cell as trimmed text, with accents composed as models write them. A missing value gives ""."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_INTEGERS
    text = str(int(value) if is_whole else value)
    if re.search("[\ud800-\udfff]", text):
        raise UserError(f"{where} holds half of an escaped character; correct it.")
    return unicodedata.normalize("NFC", text).strip()


def _listed(value: Any, column: str, where: str) -> list[Any]:
    if isinstance(value, Mapping):  # As TriviaQA and SQuAD store answers.
        return [one for key in ("value", "aliases", "text") for one in _listed(value.get(key, []), "", where)]
    if not isinstance(value, str):
        return value if isinstance(value, list) else [value]
    if written := _LIST.fullmatch(value.strip()):
        return [_item(item, where) for item in re.findall(_ITEM, written[1], re.DOTALL)]
    if re.fullmatch(r"""\[\s*['"].*['"]\s*\]""", value.strip(), re.DOTALL):
        raise UserError(f'{where} has a list of answers whose quotes do not pair up; write it as ["a", "b"].')
    return value.split("|") if column in _PLURAL_COLUMNS else [value]


def _item(item: str, where: str) -> str:
    if item[0] not in "'\"":
        return item
    try:
        with warnings.catch_warnings(action="ignore"):
            text = ast.literal_eval(item.replace("\\/", "/").replace("\n", "\\n"))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes an emoji as two halves.
    except (SyntaxError, ValueError):
        raise UserError(f"{where} has an answer with a broken escape, {item:.40}; correct it.") from None
