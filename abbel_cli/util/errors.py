"""The failures that abbel tells apart."""

import importlib.util
from collections.abc import Iterable
from difflib import get_close_matches


class AbbelError(Exception):
    """Stops the command, with a message and no traceback."""

    exit_code = 1


class UserError(AbbelError):
    """Bad usage or input. The message is one sentence naming the cause and the fix."""

    exit_code = 2


class ServiceError(Exception):
    """A server or tool stayed down through its retries. It costs one episode, which is counted and not scored."""


class PromptTooLong(Exception):
    """A prompt, with its reply budget, does not fit."""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def install_command(extra: str) -> str:
    """Returns the command that adds the extra to the abbel that is installed, wherever that came from."""
    return f"pip install 'abbel[{extra}]'"


def require(module: str, extra: str) -> None:
    """Refuses to go on without an optional package, and names its install command."""
    if importlib.util.find_spec(module) is None:
        raise UserError(f"{module} is not installed; run `{install_command(extra)}`.")


def suggestion(name: str, known: Iterable[str], otherwise: str) -> str:
    close = get_close_matches(name, list(known), n=1)
    return f"did you mean {close[0]}?" if close else otherwise
