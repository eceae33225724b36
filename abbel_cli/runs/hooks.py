"""Launching an outside command on each checkpoint. Nothing that it does can stop training."""

import os
import re
import shlex
import signal
import subprocess
import threading
from contextlib import suppress

from abbel_cli.errors import UserError
from abbel_cli.progress import Progress
from abbel_cli.runs.folder import Run


def split_command(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise UserError(f"--on-checkpoint cannot be read ({str(error).lower()}); check its quotes.") from None


class CheckpointHook:
    """Each launch keeps its output in RUN/hooks/step_N.log, which also shows that the step has had its launch."""

    def __init__(self, run: Run, command: str | None, timeout: float, progress: Progress) -> None:
        self.run, self.template, self.timeout, self.progress = run, split_command(command or ""), timeout, progress
        self._launched: dict[int, tuple[subprocess.Popen[bytes], threading.Thread]] = {}

    def __enter__(self) -> "CheckpointHook":
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        """A run that ends well waits for its commands; any other stops them."""
        try:
            if error is None and self.busy:
                self.progress.begin("Waiting for --on-checkpoint")
                for _, watcher in self._launched.values():
                    watcher.join()
        finally:
            for step in self.busy:
                _kill(self._launched[step][0])
                self._launched[step][1].join()

    @property
    def busy(self) -> list[int]:
        return [step for step, (_, watcher) in self._launched.items() if watcher.is_alive()]

    def launch(self, step: int) -> None:
        log = self.run.path / "hooks" / f"step_{step}.log"
        if not self.template or log.exists():
            return
        checkpoint, name = self.run.checkpoints.path(step), f"{self.run.name}-step{step}"
        values = {"checkpoint": checkpoint, "step": step, "run": self.run.path, "name": name}
        command = [
            re.sub(r"\{(checkpoint|step|run|name)\}", lambda m: str(values[m[1]]), part) for part in self.template
        ]
        log.parent.mkdir(exist_ok=True)
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
                )
        except OSError as error:
            self._report(step, f"could not start {command[0]} ({error.strerror})")
            return
        watcher = threading.Thread(target=self._watch, args=(step, process))
        self._launched[step] = (process, watcher)
        watcher.start()

    def _watch(self, step: int, process: subprocess.Popen[bytes]) -> None:
        try:
            if status := process.wait(self.timeout):
                self._report(step, f"exited with status {status}")
        except subprocess.TimeoutExpired:
            _kill(process)
            process.wait()
            self._report(step, f"was stopped after {self.timeout:g} s")

    def _report(self, step: int, problem: str) -> None:
        log = self.run.path / "hooks" / f"step_{step}.log"
        with log.open("a", encoding="utf-8") as output:
            output.write(f"\nabbel: the command {problem}.\n")
        self.progress.note(f"The --on-checkpoint command of step {step} {problem}; see {log}.")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
