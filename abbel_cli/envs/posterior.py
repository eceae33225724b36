"""What is known for certain, as the values still possible in each slot."""

from collections.abc import Mapping, Sequence
from functools import cached_property

Candidates = Mapping[str, Sequence[str]]

_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


def position_names(length: int) -> list[str]:
    return list(_ORDINALS[:length]) if length <= len(_ORDINALS) else [f"position {n + 1}" for n in range(length)]


class Posterior:
    """Candidates by slot, and the teacher's notation for them: one `slot:values` line each."""

    def __init__(self, candidates: Candidates, values: Sequence[str]) -> None:
        self.candidates = candidates
        self.values = values
        """All that a slot could hold before anything is known."""

    @property
    def text(self) -> str:
        return "\n".join(f"{name}:{self._join(values)}" for name, values in self.lines().items())

    def lines(self) -> Candidates:
        """Returns the lines of the notation. A subclass may add some to the candidates."""
        return self.candidates

    def read(self, belief: str) -> Candidates | None:
        """Returns the lines of a belief in the teacher's notation, or None for any other text."""
        names = {name.lower(): name for name in self.lines()}
        found: dict[str, Sequence[str]] = {}
        for line in filter(str.strip, belief.splitlines()):
            label, colon, rest = line.partition(":")
            name, values = names.get(label.strip().lower()), self._split(rest)
            if not colon or name is None or name in found or values is None:
                return None
            found[name] = values
        return found if found.keys() >= self.candidates.keys() else None

    def matches(self, believed: Candidates) -> bool:
        """Returns whether the believed candidates allow exactly what the true ones do."""
        return all(set(believed[name]) == set(values) for name, values in self.candidates.items())

    @cached_property
    def _single_characters(self) -> bool:
        return all(len(value) == 1 for value in self.values)

    def _join(self, values: Sequence[str]) -> str:
        if not self._single_characters:
            return ", ".join(values)
        # Tokenizers split digits one by one, but would merge adjacent letters into words.
        return ("" if "".join(self.values).isdigit() else " ").join(values)

    def _split(self, text: str) -> list[str] | None:
        known = set(self.values)
        if not self._single_characters:
            values = [value.strip() for value in text.split(",") if value.strip()]
        else:
            values = [value for value in text if value in known or value not in " \t,"]
            # A word such as "any" may be spelled from a vocabulary of letters, and is still no list.
            if any(len(word) > 1 and word.isalpha() for word in text.split()):
                return None
        return values if known.issuperset(values) else None
