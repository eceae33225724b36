"""Reads a reply: splits its thought from its answer, and finds its tags."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class Markers:
    """The text that opens a thought, and the text that closes it."""

    open: str
    close: str


THINK = Markers("<think>", "</think>")
KNOWN_MARKERS = (
    THINK,
    Markers("[THINK]", "[/THINK]"),
    Markers("<|channel>thought", "<channel|>"),
    Markers("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),
    Markers("<seed:think>", "</seed:think>"),
    Markers("◁think▷", "◁/think▷"),
)
"""For replies whose chat template is unknown, or does not show how it marks a thought."""


@dataclass(frozen=True)
class SplitReply:
    text: str
    """The whole reply, with its thoughts inside <think></think> whatever marked them."""
    answer: str
    """All that lies outside the thoughts."""
    unclosed: Markers | None = None
    """The markers of a thought that the reply ends in."""


def split_reply(reply: str, markers: Sequence[Markers] = KNOWN_MARKERS, opened: Markers | None = None) -> SplitReply:
    """Separates thoughts from the answer. `opened` says that the prompt ended inside a thought.

    A closing marker without an opening one ends a thought that began with the reply.
    """
    text, answer, inside = THINK.open if opened else "", "", opened
    for place, piece in enumerate(_pattern(tuple(markers)).split(reply)):
        opens = next((pair for pair in markers if piece == pair.open), None) if place % 2 else None
        if place % 2 == 0 or (inside and piece != inside.close):
            text += piece
            answer += "" if inside else piece
        elif opens:
            text, inside = text + THINK.open, opens
        else:
            text, answer, inside = text + THINK.close, answer if inside else "", None
    return SplitReply(text, answer, inside)


@cache
def _pattern(markers: tuple[Markers, ...]) -> re.Pattern[str]:
    texts = sorted({text for pair in markers for text in (pair.open, pair.close) if text}, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, texts))})")


def without_reasoning(reply: str, cut_off: bool = False) -> str:
    """Returns what a reply's text holds outside its thoughts. An engine's `Reply.answer` also knows the prompt.

    A thought that is never closed hides the rest only if the reply was `cut_off`.
    """
    split = split_reply(reply)
    if split.unclosed and not cut_off:
        return split.answer + THINK.open + split.text.rpartition(THINK.open)[2]
    return split.answer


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
