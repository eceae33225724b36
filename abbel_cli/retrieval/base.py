"""What indexes, the in-process retriever and the HTTP client have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import psutil

CORPUS_FILE = "corpus.jsonl"
"""The name of a prepared folder's passages."""
Passage = dict[str, str]
"""`id`, and `contents`: a quoted title, a newline and the text."""


@dataclass(frozen=True, slots=True)
class Hit:
    passage: Passage
    score: float

    @property
    def title(self) -> str:
        """The first line with its quotes, unless it is the only one."""
        first, more, _ = self.passage["contents"].strip().partition("\n")
        return first.strip() if more else '""'

    @property
    def text(self) -> str:
        return self.passage["contents"].strip().split("\n", 1)[-1]


class Index(Protocol):
    method: str
    size: int

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        """For each query at most `topk` different passages, best first."""


class Retriever(Protocol):
    async def search(
        self, queries: Sequence[str], topk: int, on_retry: Callable[[], None] | None = None
    ) -> list[list[Hit]]:
        """Raises ServiceError once a server has stayed down through its retries."""


def contents(title: str, text: str) -> str:
    return f'"{" ".join(title.split())}"\n{text.strip()}'


def in_units(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size / 1e6, 0.1):,.1f} MB"


def memory_note(needed: int) -> str:
    available = psutil.virtual_memory().available
    return f"The index needs {in_units(needed)} of memory; {in_units(available)} is available."
