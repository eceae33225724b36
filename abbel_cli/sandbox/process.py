"""One disposable sandboxed process, and the limits that are kept from outside it."""

import json
import os
import re
import selectors
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import psutil

from abbel_cli.sandbox.jail import Jail, Jailed, Limits
from abbel_cli.sandbox.values import decode
from abbel_cli.util.errors import ServiceError

_POLL_S = 0.05
_START_S = 60.0
_IMPORT = re.compile(r"^[ \t]*((?:from [\w.]+ )?import [\w., ]+)", re.MULTILINE)
_MOST_IMPORTS = 32


@dataclass(frozen=True)
class Outcome:
    """What came of one expression, or of one script."""

    value: Any = None
    error: str | None = None
    """The exception, or the limit that was passed; None if there was neither."""
    output: str = ""
    """Standard output and error together."""


class _Broken(Exception):
    """The process can be asked nothing more."""


def evaluate_some(
    jail: Jail, source: str, expressions: Sequence[str | None], limits: Limits, abandoned: threading.Event
) -> list[Outcome]:
    """Returns the outcomes of the expressions, up to and including the first that ends the process."""
    outcomes = []
    with jail(limits, _START_S + limits.seconds * len(expressions)) as jailed:
        process = _Process(jailed, limits, abandoned)
        try:
            process.ask({"imports": []}, _START_S)
        except _Broken as cause:
            raise ServiceError(process.output().strip() or str(cause)) from None
        try:
            # Importing pandas can take longer than a test may, and is no fault of the code.
            if imports := _IMPORT.findall(source)[:_MOST_IMPORTS]:
                process.ask({"imports": imports}, _START_S)
        except _Broken as cause:
            return [Outcome(error=str(cause), output=process.output())] * len(expressions)
        try:
            for expression in expressions:
                outcomes.append(process.ask({"source": source, "expression": expression}, limits.seconds))
        except _Broken as cause:
            outcomes.append(Outcome(error=str(cause), output=process.output()))
    return outcomes


class _Process:
    def __init__(self, jailed: Jailed, limits: Limits, abandoned: threading.Event) -> None:
        self.python, self.disk_use, self.limits, self.abandoned = jailed.python, jailed.disk_use, limits, abandoned
        streams = (jailed.pipes.stdin, jailed.pipes.stdout, jailed.pipes.stderr)
        self.requests, self.answers, self.prints = (stream.fileno() for stream in streams)
        self.room = int(limits.output_kib * 1024)
        self.received: dict[int, bytearray] = {}
        self.looked_at = time.monotonic()
        self.confined = False
        """Set by its first answer. Until then, its scratch folder may still be the machine's own."""
        os.set_blocking(self.requests, False)

    def output(self) -> str:
        return self.received[self.prints][: self.room].decode(errors="replace")

    def ask(self, request: dict[str, Any], seconds: float) -> Outcome:
        self.received = {self.answers: bytearray(), self.prints: bytearray()}
        try:
            self._exchange(json.dumps(request).encode() + b"\n", seconds)
        except psutil.NoSuchProcess:
            raise _Broken("the process exited") from None
        try:
            answer = json.loads(self.received[self.answers])
            value, error = (None, answer) if isinstance(answer, str) else (decode(answer), None)
        except Exception:
            raise _Broken("its result could not be read") from None
        self._check_disk()
        self.confined = True
        return Outcome(value, error, self.output())

    def _exchange(self, unsent: bytes, seconds: float) -> None:
        """Sends a line, and reads until one has come back and all that was printed has too."""
        started, asleep = self._cpu_seconds(), 0.0
        with selectors.PollSelector() as selector:
            selector.register(self.requests, selectors.EVENT_WRITE)
            selector.register(self.answers, selectors.EVENT_READ)
            selector.register(self.prints, selectors.EVENT_READ)
            while True:
                over = b"\n" in self.received[self.answers] or self.answers not in selector.get_map()
                ready = selector.select(0 if over else _POLL_S)
                for key, _ in ready:
                    if key.fd == self.requests:
                        unsent = self._send(unsent)
                    if not (unsent if key.fd == self.requests else self._receive(key.fd)):
                        selector.unregister(key.fd)
                if over and not ready:
                    break
                if time.monotonic() - self.looked_at >= _POLL_S:
                    asleep += self._look()
                    if self._cpu_seconds() - started + asleep > seconds:
                        raise _Broken(f"it ran past the time limit of {seconds:g} s")
        if not self.received[self.answers]:
            raise _Broken("the process exited")

    def _send(self, unsent: bytes) -> bytes:
        try:
            return unsent[os.write(self.requests, unsent) :]
        except BrokenPipeError:
            return b""

    def _receive(self, descriptor: int) -> bytes:
        chunk = os.read(descriptor, 2**16)
        self.received[descriptor] += chunk
        if sum(map(len, self.received.values())) > self.room:
            raise _Broken(f"it passed the output limit of {self.limits.output_kib} KiB")
        return chunk

    def _cpu_seconds(self) -> float:
        return sum(self.python.cpu_times()[:2])

    def _look(self) -> float:
        """Checks what the kernel does not limit. Returns the time to charge as sleep since the last look."""
        self.looked_at = time.monotonic()
        if self.abandoned.is_set():
            raise _Broken("it was cancelled")
        self._check_disk()
        return 0.0 if self.python.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) else _POLL_S

    def _check_disk(self) -> None:
        files, size = self.disk_use() if self.confined else (0, 0)
        if files > self.limits.files:
            raise _Broken(f"it passed the limit of {self.limits.files} files")
        if size > self.limits.disk_mib * 2**20:
            raise _Broken(f"it passed the disk limit of {self.limits.disk_mib} MiB")
