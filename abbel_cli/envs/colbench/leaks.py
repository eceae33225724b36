"""Telling a simulated user's answer from a copy of the reference solution."""

import re

_TOKEN = re.compile(r"\w+|[^\w\s'\"`\\]")
_TEXT = re.compile(r'''("""[\s\S]*?"""|\'\'\'[\s\S]*?\'\'\'|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)''')
_DEFINITION = re.compile(r"\bdef \w+\([^\n]*\)[^\n:]*:\s+(?:return\b|[^\n]*\n[ \t]+\S)|\bdef \w+\([^\n]*:\n[ \t]+\S")
_RUN = 6
"""Tokens that must agree in a row."""
_FEWEST, _PLENTY = 2, 24


class LeakGuard:
    """Flags a code block, a function with its body, and a quotation of 24 tokens of the reference or half of it.

    What the description already shows does not count, and nor do strings and comments: the user has to be able to
    give an exact message, a constant or one short formula. An account of the code in words is the game itself.
    """

    def __init__(self, description: str, reference: str) -> None:
        public = " ".join(_TOKEN.findall(description))
        hidden = [line for line in reference.splitlines() if not _is_public_signature(line, public)]
        self.tokens, self.is_code = [], []
        for place, part in enumerate(_TEXT.split("\n".join(hidden))):
            found = _TOKEN.findall(part)
            self.tokens += found
            self.is_code += [place % 2 == 0] * len(found)
        self.run = max(min(_RUN, len(self.tokens)), 1)
        self.public = self._runs(_TOKEN.findall(description))
        self.limit = min(max(sum(self.is_code) / 2, _FEWEST), _PLENTY)

    def leaks(self, answer: str) -> bool:
        if "```" in answer or _DEFINITION.search(answer):
            return True
        said = self._runs(_TOKEN.findall(answer)) - self.public
        starts = [start for start in range(len(self.tokens)) if tuple(self.tokens[start : start + self.run]) in said]
        quoted = {place for start in starts for place in range(start, start + self.run) if self.is_code[place]}
        return len(quoted) >= self.limit

    def _runs(self, tokens: list[str]) -> set[tuple[str, ...]]:
        return set(zip(*(tokens[start:] for start in range(self.run))))


def _is_public_signature(line: str, public: str) -> bool:
    return line.startswith("def ") and " ".join(_TOKEN.findall(line.rstrip().removesuffix(":"))) in public
