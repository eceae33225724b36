"""Finding tagged spans in a model's reply."""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"


def without_reasoning(reply: str, cut_off: bool = False) -> str:
    """What follows the reasoning, so that a tag mentioned while thinking is never taken for the answer.

    The opening marker may be missing, since some chat templates write it. A thought that is never closed hides
    the rest only if the reply was cut off inside it; otherwise the model just forgot the marker.
    """
    before, closed, after = reply.rpartition(THINK_CLOSE)
    answer = before.partition(THINK_OPEN)[0] + after if closed and THINK_OPEN in before else after
    return answer.partition(THINK_OPEN)[0] if cut_off else answer


def find_tag(text: str, tag: str) -> str | None:
    """The trimmed content of the first complete pair, in any letter case."""
    start = None
    for marker in re.finditer(f"<(/?){re.escape(tag)}>", text, re.IGNORECASE):
        if not marker[1]:
            start = marker.end()
        elif start is not None:
            return text[start : marker.start()].strip()
    return None
