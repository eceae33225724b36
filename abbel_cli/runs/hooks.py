"""Launching an outside command on each checkpoint. Nothing that it does can stop training."""

import os
import re
import shlex
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from abbel_cli.runs.folder import Run
from abbel_cli.util.concurrency import in_background
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.secrets import mask

_POLL_S = 0.05
_LAST_OUTPUT_S = 2


def split_command(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise UserError(f"--on-checkpoint cannot be read ({str(error).lower()}); check its quotes.") from None


class CheckpointHook:
    """Runs the command once for each checkpoint, with its output in RUN/hooks/step_N.log.

    Until the command has ended by itself, a file step_N.unfinished says that it is to be run again.
    """

    def __init__(self, run: Run, command: str | None, timeout: float, progress: Progress) -> None:
        self.run, self.template, self.timeout, self.progress = run, split_command(command or ""), timeout, progress
        self._folder = run.path / "hooks"
        self._watchers: dict[int, threading.Thread] = {}
        self._stopping = threading.Event()

    def __enter__(self) -> "CheckpointHook":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        """Waits for the commands if the run ended well, and otherwise stops them."""
        try:
            if error is None and any(watcher.is_alive() for watcher in self._watchers.values()):
                self.progress.begin("Waiting for --on-checkpoint")
                self._join()
        finally:
            self._stopping.set()
            self._join()

    def _join(self) -> None:
        for watcher in self._watchers.values():
            watcher.join()

    @property
    def unfinished(self) -> list[int]:
        """The steps whose command is running, or was stopped."""
        return [int(file.stem.removeprefix("step_")) for file in self._folder.glob("step_*.unfinished")]

    def launch(self, step: int) -> None:
        log, marker = (self._folder / f"step_{step}.{suffix}" for suffix in ("log", "unfinished"))
        if self.template and step not in self._watchers and (marker.exists() or not log.exists()):
            self._folder.mkdir(exist_ok=True)
            marker.touch()
            self._watchers[step] = threading.Thread(target=self._watch, args=(step, log, marker))
            self._watchers[step].start()

    def _commands(self, step: int) -> list[list[str]]:
        """Returns the user's command, after one that merges an adapter if it needs plain weights."""
        checkpoint = model = self.run.checkpoints.path(step)
        merge = []
        if any("{model}" in part for part in self.template) and (checkpoint / "adapter_config.json").exists():
            model = checkpoint / "merged"
            export = [sys.executable, "-P", "-m", "abbel_cli", "export", str(checkpoint), "--out", str(model)]
            merge = [] if model.exists() else [export]
        values = {"checkpoint": checkpoint, "model": model, "step": step, "run": self.run.path}
        values["name"] = f"{self.run.name}-step{step}"
        placeholder = re.compile(rf"\{{({'|'.join(values)})\}}")
        return [*merge, [placeholder.sub(lambda found: str(values[found[1]]), part) for part in self.template]]

    def _watch(self, step: int, log: Path, marker: Path) -> None:
        with log.open("w", encoding="utf-8", buffering=1) as output:
            problem = next(filter(None, (self._run(command, output) for command in self._commands(step))), None)
            if problem:
                output.write(f"\nabbel: the command {problem}.\n")
                self.progress.note(f"The --on-checkpoint command of step {step} {problem}; see {log}.")
        if not (problem and self._stopping.is_set()):
            marker.unlink()

    def _run(self, command: list[str], output: TextIO) -> str | None:
        """Returns what went wrong, if anything."""
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        try:
            process = subprocess.Popen(command, **pipes, process_group=0, encoding="utf-8", errors="replace")
        except OSError as error:
            return f"could not start {command[0]} ({error.strerror})"
        copying = in_background(lambda: _copy_masked(process, output))
        deadline = time.monotonic() + self.timeout
        while process.poll() is None and time.monotonic() < deadline and not self._stopping.wait(_POLL_S):
            pass
        if stopped := process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        status = process.wait()
        wait([copying], _LAST_OUTPUT_S)  # A process that the command left running may hold the pipe open.
        if not stopped:
            return f"exited with status {status}" if status else None
        return "was stopped with the run" if self._stopping.is_set() else f"was stopped after {self.timeout:g} s"


def _copy_masked(process: subprocess.Popen[str], output: TextIO) -> None:
    assert process.stdout
    with process.stdout as lines:
        for line in lines:
            with suppress(ValueError):  # The log has been closed.
                output.write(mask(line))
