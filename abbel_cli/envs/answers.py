"""The rule by which published QA benchmarks score a short answer. It ignores all ASCII punctuation."""

import re
import string
import unicodedata
from collections.abc import Iterable
from functools import partial

from abbel_cli.envs.matching import overlap

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_composed = partial(unicodedata.normalize, "NFC")  # A file may store an accent apart from its letter.
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def normalize(text: str) -> str:
    """Lower case, without ASCII punctuation, articles or extra spaces. Accents and other dashes stay."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, aliases: str | Iterable[str]) -> float:
    """1 if the answer equals an alias once both are normalised, else 0."""
    return float(any(given == wanted for given, wanted in _compared(answer, aliases)))


def f1(answer: str, aliases: str | Iterable[str]) -> float:
    """The overlap of words, counting repeats, with the alias that fits best."""
    return max((overlap(given, wanted) for given, wanted in _compared(answer, aliases)), default=0.0)


def _compared(answer: str, aliases: str | Iterable[str]) -> Iterable[tuple[list[str], list[str]]]:
    """The words of the answer and of each alias.

    An alias that normalises to nothing, such as "A" or "!!!", is compared as it is written, in any letter case:
    it can still be given, and a blank answer does not earn it.
    """
    answer = _composed(answer)
    given = normalize(answer).split()
    for alias in map(_composed, [aliases] if isinstance(aliases, str) else aliases):
        if wanted := normalize(alias).split():
            yield given, wanted
        elif alias.strip():
            yield answer.lower().split(), alias.lower().split()
