"""Describing a failure in the user's code without abbel's own frames."""

import traceback
from pathlib import Path

from abbel_cli.errors import ServiceError

_OURS = str(Path(__file__).parent)


def describe_failure(error: BaseException) -> str:
    """The error and the frames outside abbel. With none outside, the fault is ours, and all are shown."""
    if isinstance(error, ServiceError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith((_OURS, "<frozen"))]
    shown = theirs if theirs or isinstance(error, SyntaxError) else frames
    return "".join([*traceback.format_list(shown), *traceback.format_exception_only(error)]).rstrip()
