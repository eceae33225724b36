"""Compares short answers: by the rule of published QA benchmarks, or by what they say."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable
from fractions import Fraction
from functools import partial

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_composed = partial(unicodedata.normalize, "NFC")  # A file may store an accent apart from its letter.
_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


def normalize(text: str) -> str:
    """Returns the text in lower case, without ASCII punctuation, articles or extra spaces. Accents and dashes stay."""
    return " ".join(_ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split())


def exact_match(answer: str, aliases: str | Iterable[str]) -> float:
    """Returns 1 if the answer equals an alias once both are normalised, else 0."""
    return float(any(given == wanted for given, wanted in _compared(answer, aliases)))


def f1(answer: str, aliases: str | Iterable[str]) -> float:
    """Returns the overlap of words, counting repeats, with the alias that fits best."""
    return max((overlap(given, wanted) for given, wanted in _compared(answer, aliases)), default=0.0)


def _compared(answer: str, aliases: str | Iterable[str]) -> Iterable[tuple[list[str], list[str]]]:
    """Yields the words of the answer and of each alias.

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


Terms = tuple[str | Fraction, ...]

_PLAIN = {
    **dict.fromkeys(map(ord, "‘’‚‛ʼ´`"), "'"),
    **dict.fromkeys(map(ord, "“”„‟«»「」"), '"'),
    **dict.fromkeys(map(ord, "‐‑‒–—―−"), "-"),
    **dict.fromkeys(map(ord, "\u00ad\u200b\u200c\u200d\u2060\ufeff")),
    **str.maketrans({"×": "*", "÷": "/", "⁄": "/", "≤": "<=", "≥": ">=", "≠": "!=", "。": ".", "、": ","}),
}
_SUPERSCRIPTS = re.compile("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻]+")
_BEFORE_FRACTION = re.compile(r"(?<=\d)(?=[¼-¾⅐-⅞])")
_WRAPPED = re.compile(
    r"""\\(?:boxed|text)\{(.+)\} | \\\((.+)\\\) | \$+([^$]+)\$+ | \*+([^*]+)\*+ | _([^_]+)_ | "(.+)" | '(.+)'
    | \(([^(),]+)\) | \[([^\[\],]+)\]""",
    re.VERBOSE | re.DOTALL,
)
_TERM = re.compile(
    r"""(?P<version>\d+(?:\.\d+){2,})
    | (?P<number>(?:(?<![\w)\]])[-+])?
        (?:(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\w))?)
    | (?P<word>[^\W\d_]+(?:'[^\W\d_]+|\.[^\W\d_](?!\w))*)
    | (?P<hyphen>(?<=[^\W\d_]{2})-(?=\w)|(?<=\w)-(?=[^\W\d_]{2})|(?<=[^\W\d_]{2}[ ])-(?=[ ]))
    | (?P<meaningful>(?<=\d)[:!]|!(?==)|(?<=\d)['"](?!\w{2}))
    | (?P<punctuation>[.,;:!?¿¡'"_])
    | \S""",
    re.VERBOSE,
)
_LONGEST_NUMBER = 1000
_ARTICLES = ("a", "an", "the")


def terms(text: str) -> Terms:
    """Returns the words, numbers and symbols of a text. Two spellings of one answer have equal terms."""
    text = _unwrapped(_plain(text))
    has_maths = bool(re.search(r"[\d+*/^=<>]", text))
    found: list[str | Fraction] = []
    for match in _TERM.finditer(text):
        if match["number"] and len(match[0]) < _LONGEST_NUMBER:
            found.append(Fraction(match[0].replace(",", "")))
        elif match["word"]:
            found.append(re.sub("['.]", "", match[0]))
        elif not (match["hyphen"] or match["punctuation"] or (match[0] in "()[]" and not has_maths)):
            found.append(match[0])
    return _as_quotient(_without_articles(found)) or tuple(text.split())


def same_answer(answer: str, aliases: Iterable[str]) -> float:
    """Returns 1 if the answer has the terms of an alias, else 0."""
    given = terms(answer)
    return float(bool(given) and any(given == terms(alias) for alias in aliases))


def term_f1(answer: str, aliases: Iterable[str]) -> float:
    """Returns the overlap of terms with the alias that fits best."""
    given = terms(answer)
    return max((overlap(given, terms(alias)) for alias in aliases if given), default=0.0)


def overlap(given: Iterable[object], wanted: Iterable[object]) -> float:
    """Returns the F1 score of two multisets."""
    first, second = Counter(given), Counter(wanted)
    return 2 * (first & second).total() / (first.total() + second.total())


def _plain(text: str) -> str:
    """Returns the text in lower case and in plain characters. 10² and 1½ keep their values."""
    text = _SUPERSCRIPTS.sub(lambda power: "^" + power[0], _BEFORE_FRACTION.sub(" ", text))
    return unicodedata.normalize("NFKC", text.translate(_PLAIN)).translate(_PLAIN).casefold()


def _unwrapped(text: str) -> str:
    """Removes a final full stop, and any quotes, brackets, Markdown or LaTeX around the whole answer."""
    for _ in range(8):
        text = text.strip().removesuffix(".").strip() or text.strip()
        if not (wrapped := _WRAPPED.fullmatch(text)):
            break
        text = wrapped[wrapped.lastindex or 0]
    return re.sub(r"^(\w)\)$", r"\1", text)


def _without_articles(found: list[str | Fraction]) -> Terms:
    """Drops each article before a word or a number. The A of "vitamin A", "A B" or "a+b" is none."""

    def is_article(term: object, following: object) -> bool:
        is_word = isinstance(following, str) and len(following) > 1
        return term in _ARTICLES and (is_word or (term == "the" and following is not None))

    return tuple(term for term, following in zip(found, [*found[1:], None]) if not is_article(term, following))


def _as_quotient(found: Terms) -> Terms:
    match found:
        case (Fraction() as top, "/", Fraction() as bottom) if bottom:
            return (top / bottom,)
    return found
