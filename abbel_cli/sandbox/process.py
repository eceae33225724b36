"""One disposable sandboxed process, and the limits that are kept from outside it."""

import json
import os
import re
import selectors
import subprocess
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from typing import Any

import psutil

from abbel_cli.errors import ServiceError
from abbel_cli.sandbox import jail
from abbel_cli.sandbox.syscalls import seccomp_filter
from abbel_cli.sandbox.values import decode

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
    source: str, expressions: Sequence[str | None], limits: jail.Limits, abandoned: threading.Event
) -> list[Outcome]:
    """The outcomes of the expressions, up to and including the first that ends the process."""
    outcomes = []
    with _started(limits, _START_S + limits.seconds * len(expressions), abandoned) as process:
        try:
            process.ask({"imports": []}, _START_S)
        except _Broken as cause:
            raise ServiceError(f"the sandbox did not start: {process.output().strip() or cause}") from None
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


@contextmanager
def _started(limits: jail.Limits, cpu_seconds: float, abandoned: threading.Event) -> Iterator["_Process"]:
    with ExitStack() as stack:
        reading, writing = os.pipe()
        info = stack.enter_context(os.fdopen(reading, "rb"))
        with os.fdopen(writing, "wb"), TemporaryFile() as rules:
            descriptors = (rules.fileno(), writing)
            command = jail.command(limits, cpu_seconds, *descriptors)
            os.pwrite(rules.fileno(), seccomp_filter(), 0)
            pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            # A session of its own, or Ctrl-C would kill it and look like the code's failure.
            bwrap = subprocess.Popen(command, 0, env={}, pass_fds=descriptors, start_new_session=True, **pipes)
        stack.enter_context(bwrap)
        try:
            python = psutil.Process(json.loads(info.read())["child-pid"])
        except (ValueError, psutil.Error):
            raise ServiceError(f"the sandbox did not start: {bwrap.communicate()[1].decode().strip()}") from None
        try:
            yield _Process(bwrap, python, limits, abandoned)
        finally:
            with suppress(psutil.NoSuchProcess):
                python.kill()


class _Process:
    def __init__(self, bwrap: Any, python: psutil.Process, limits: jail.Limits, abandoned: threading.Event) -> None:
        self.python, self.limits, self.abandoned = python, limits, abandoned
        self.requests, self.answers, self.prints = (pipe.fileno() for pipe in (bwrap.stdin, bwrap.stdout, bwrap.stderr))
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
        self.confined = True
        return Outcome(value, error, self.output())

    def _exchange(self, unsent: bytes, seconds: float) -> None:
        """Send a line, and read until one has come back and all that was printed has too."""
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
        """Check what the kernel does not limit. Returns the time to charge as sleep since the last look."""
        self.looked_at = time.monotonic()
        if self.abandoned.is_set():
            raise _Broken("it was cancelled")
        if self.confined:
            with suppress(OSError):  # It has just exited.
                disk = os.statvfs(f"/proc/{self.python.pid}/root{jail.SCRATCH}")
                if disk.f_files - disk.f_ffree > self.limits.files:
                    raise _Broken(f"it passed the limit of {self.limits.files} files")
        return 0.0 if self.python.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP) else _POLL_S
