"""Keeps the values of secret environment variables out of prompts, files and the screen."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any, TextIO
from urllib.parse import quote, quote_plus

_SECRET_NAME = re.compile(r"((^|_)(API)?KEY|TOKEN|SECRET|PASSWORD|PASSWD|_PASS|_PWD|_PAT)(_\d+|_ID)?$", re.IGNORECASE)
_TOKENIZER_NAME = re.compile(r"(^|_)(BOS|EOS|PAD|UNK|MASK|STOP)_TOKEN$", re.IGNORECASE)
_PASSWORD_IN_URL = re.compile(r"\w+://[^/:@\s]*:([^/\s]+)@")

_declared: set[str] = set()
_known: tuple[Any, dict[str, str]] = (None, {})


def declare_secret(variable: str) -> None:
    """Marks a variable as secret whatever its name, such as one that `--api-key-env` names."""
    _declared.add(variable)


def variable_in(text: str) -> str | None:
    """Returns the name of a secret variable whose value the text holds."""
    return next((name for spelling, name in _spellings().items() if spelling in text), None)


def mask(text: str) -> str:
    """Replaces each secret with its variable's name, in brackets."""
    for spelling, name in _spellings().items():
        text = text.replace(spelling, f"[{name}]")
    return text


class MaskedStream:
    """A text stream that masks what is written to it."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask(text) if isinstance(text, str) else text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _spellings() -> dict[str, str]:
    """Maps each secret, as text, JSON and URLs spell it, to its variable. Longer ones come first."""
    global _known
    # Comparing the undecoded variables takes a microsecond, and this runs for every observation.
    state = (os.environ._data, _declared)  # type: ignore[attr-defined]
    if state != _known[0]:
        found = {
            spelling: name
            for name, value in _secrets()
            for spelling in (value, json.dumps(value)[1:-1], quote(os.fsencode(value)), quote_plus(os.fsencode(value)))
        }
        _known = tuple(part.copy() for part in state), dict(sorted(found.items(), key=lambda item: -len(item[0])))
    return _known[1]


def _secrets() -> Iterator[tuple[str, str]]:
    for name, value in os.environ.items():
        if name in _declared or (_SECRET_NAME.search(name) and not _TOKENIZER_NAME.search(name)):
            value = re.sub("^(Basic|Bearer) ", "", value.strip())
        else:
            value = login[1] if (login := _PASSWORD_IN_URL.match(value)) else ""
        # A short value, or one plain word such as "postgres", also occurs in text that is no secret.
        if len(value) >= (12 if value.isalpha() or value.isdigit() else 8):
            yield name, value
