"""Finds tagged spans in a model's reply."""

import re
from collections.abc import Iterator, Sequence


def tagged_spans(text: str, tags: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each complete pair of these tags as it closes: its tag and its trimmed content. Case is ignored."""
    names = {tag.casefold(): tag for tag in tags}
    starts: dict[str, int] = {}
    for marker in re.finditer(f"<(/?)({'|'.join(map(re.escape, tags))}) ?(/?)>", text, re.IGNORECASE):
        closes, tag, empty = marker[1], names.get(marker[2].casefold()), marker[3]
        if tag and empty:
            yield tag, ""
        elif tag and not closes:
            starts[tag] = marker.end()
        elif tag in starts:
            yield tag, text[starts.pop(tag) : marker.start()].strip()


def find_tag(text: str, tag: str) -> str | None:
    """Returns the trimmed content of the first complete pair, in any letter case."""
    return next((content for _, content in tagged_spans(text, [tag])), None)
