"""Every reply that a server gave, kept as it arrives, so that an episode which is played again buys nothing twice."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from pydantic import BaseModel, ValidationError

from abbel_cli.engines.completions import Completion
from abbel_cli.errors import UserError
from abbel_cli.files import complete_lines
from abbel_cli.secrets import mask


class Receipt(BaseModel):
    request: str
    """A hash of the request and of the episode that made it."""
    model: str
    completion: Completion


class Receipts:
    """An append-only file. `earlier` holds what it had when it was opened."""

    def __init__(self, file: Path) -> None:
        self.file, self._whole = file, 0
        self._log: BinaryIO | None = None
        self.earlier: dict[str, Receipt] = {}
        for number, line in enumerate(complete_lines(file), 1):
            try:
                receipt = Receipt.model_validate_json(line)
            except ValidationError:
                raise UserError(f"{file}, line {number}, is not a reply; delete that line.") from None
            self.earlier[receipt.request] = receipt
            self._whole += len(line)

    def add(self, receipt: Receipt) -> None:
        if self._log is None:
            self._log = self.file.open("ab")
            self._log.truncate(self._whole)  # A line that a kill cut short.
        self._log.write(
            mask(receipt.model_dump_json(exclude_defaults=True, exclude={"completion": {"answer"}})).encode() + b"\n"
        )
        self._log.flush()

    def close(self) -> None:
        if self._log:
            os.fsync(self._log.fileno())
            self._log.close()


@dataclass
class Tab:
    """One episode's requests. It follows the episode's task, so environments need not pass it to their models."""

    receipts: Receipts
    episode: str
    costs: list[float] = field(default_factory=list)
    _asked: Counter[str] = field(default_factory=Counter)

    @staticmethod
    def current() -> "Tab | None":
        return _TAB.get()

    @contextmanager
    def running(self) -> Iterator["Tab"]:
        token = _TAB.set(self)
        try:
            yield self
        finally:
            _TAB.reset(token)

    def name(self, body: Mapping[str, Any]) -> str:
        """Equal requests are separate samples, whether two episodes make them or one makes both."""
        digest = hashlib.blake2b(json.dumps([self.episode, body]).encode(), digest_size=16).hexdigest()
        self._asked[digest] += 1
        return f"{digest}-{self._asked[digest]}"


_TAB: ContextVar[Tab | None] = ContextVar("tab", default=None)
