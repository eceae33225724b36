"""Commands as real processes. They are forked from one that has made the imports, so a kill lands in real work."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["abbel_cli.training.job", "abbel_cli.evaluation.engine_pool", "transformers.models.llama.modeling_llama"]
)


def _start(function, args, folder, variables, log):
    os.setsid()
    os.chdir(folder)
    os.environ.update(variables)
    with log.open("ab") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.modules["torch"].set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    function(*args)


class Process:
    """`function(*args)` in a session of its own, which shows what it leaves running."""

    def __init__(self, function, *args):
        self.log = Path(f"process-{time.monotonic_ns()}.log").resolve()
        self._process = _FORKS.Process(target=_start, args=(function, args, Path.cwd(), dict(os.environ), self.log))
        self._process.start()
        self.pid = self._process.pid
        self.until(self.log.exists)

    @property
    def running(self):
        return self._process.is_alive()

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def until(self, condition, seconds=300):
        """Whether it still runs once the condition holds."""
        deadline = time.monotonic() + seconds
        while self.running and not condition():
            assert time.monotonic() < deadline, self.output
            time.sleep(0.001)
        return self.running

    def wait(self, seconds=600):
        """Its exit status, or None if it is still running."""
        self._process.join(seconds)
        return self._process.exitcode

    def stop(self, number=signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)
        if (status := self.wait(30)) is None:
            for process in self.survivors():
                process.kill()
        return status

    def survivors(self):
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


def command(*args):
    from abbel_cli.cli import main

    return Process(main, [str(argument) for argument in args])


def finish(*args):
    process = command(*args)
    assert process.wait() == 0, process.output
    return process
