"""The two jails: what sandboxed code can see and use under bubblewrap, and under Landlock."""

import json
import math
import os
import shutil
import site
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import IO, Any

import psutil

from abbel_cli.sandbox.syscalls import seccomp_filter
from abbel_cli.util.errors import ServiceError, UserError

_SCRATCH = "/tmp"
_HOME = "/tmp/sandbox"  # Empty even where Python itself is installed under /tmp.
_MIB = 2**20
_OPEN_FILES = 64
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")
_WORKER = Path(__file__).with_name("worker.py")


@dataclass(frozen=True)
class Limits:
    """What one piece of code may use. It is always one process, with one thread."""

    seconds: float = 10.0
    """For each expression: time spent computing or asleep, but not waiting for a busy machine."""
    memory_mib: int = 1024
    disk_mib: int = 16
    files: int = 1000
    output_kib: int = 1024
    """For each expression: what it prints and its value, together."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 < value < math.inf:
                raise UserError(f"The sandbox's limit {name} cannot be {value}; give a number above 0.")


@dataclass(frozen=True)
class Jailed:
    """A running worker.py."""

    pipes: Any
    """The process whose standard streams lead to it."""
    python: psutil.Process
    disk_use: Callable[[], tuple[float, float]]
    """Returns the number of its files, and their bytes where the kernel does not limit those."""


Jail = Callable[[Limits, float], AbstractContextManager[Jailed]]
"""Starts a worker, which the kernel ends after so many seconds of computing. It raises ServiceError if it cannot."""


@contextmanager
def bubblewrap(limits: Limits, cpu_seconds: float) -> Iterator[Jailed]:
    """Starts the worker in namespaces of its own, where it sees only libraries and an empty /tmp in memory."""
    if (bwrap := shutil.which("bwrap")) is None:
        raise ServiceError("it is not installed")
    with ExitStack() as stack:
        reading, writing = os.pipe()
        info = stack.enter_context(os.fdopen(reading, "rb"))
        with os.fdopen(writing, "wb"), _filter_file() as rules:
            command = [
                *(bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
                *("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
                *("--seccomp", str(rules.fileno()), "--info-fd", str(writing)),
                *("--size", str(int(limits.disk_mib * _MIB)), "--tmpfs", _SCRATCH, "--dir", _HOME, "--chdir", _HOME),
                *(word for path in _libraries() for word in ("--ro-bind-try", path, path)),
                *("--ro-bind", str(_WORKER), "/worker.py", "--dev-bind", "/dev/null", "/dev/null", "--remount-ro", "/"),
                *(word for name, value in _variables(_HOME).items() for word in ("--setenv", name, value)),
                *(_python(), "-SBPu", "/worker.py", *_worker_arguments(limits, cpu_seconds)),
            ]
            process = stack.enter_context(_start(command, env={}, pass_fds=(rules.fileno(), writing)))
        try:
            python = psutil.Process(json.loads(info.read())["child-pid"])
        except (ValueError, psutil.Error):
            raise ServiceError(process.communicate()[1].decode().strip()) from None

        def disk_use() -> tuple[float, float]:
            with suppress(OSError):  # It has just exited.
                disk = os.statvfs(f"/proc/{python.pid}/root{_SCRATCH}")
                return disk.f_files - disk.f_ffree, 0
            return 0, 0

        stack.callback(_kill, python)
        yield Jailed(process, python, disk_use)


@contextmanager
def landlock(limits: Limits, cpu_seconds: float) -> Iterator[Jailed]:
    """Starts the worker in a temporary folder, outside which it can open only libraries."""
    with ExitStack() as stack:
        scratch = stack.enter_context(TemporaryDirectory(prefix="abbel-sandbox-", ignore_cleanup_errors=True))
        with _filter_file() as rules:
            confinement = {"parent": os.getpid(), "readable": _libraries(), "filter_fd": rules.fileno()}
            confinement["file_bytes"] = int(limits.disk_mib * _MIB)
            command = [_python(), "-SBPu", str(_WORKER.with_name("landlock.py")), json.dumps(confinement), str(_WORKER)]
            command += _worker_arguments(limits, cpu_seconds)
            variables = {**_variables(scratch), "TMPDIR": scratch}
            process = stack.enter_context(_start(command, env=variables, cwd=scratch, pass_fds=[rules.fileno()]))
        stack.callback(_kill, python := psutil.Process(process.pid))
        yield Jailed(process, python, lambda: _disk_use(scratch, process.pid))


JAILS: dict[str, Jail] = {"bubblewrap": bubblewrap, "Landlock": landlock}
"""The first that starts is used."""


def _disk_use(scratch: str, pid: int) -> tuple[float, float]:
    """Counts what the folder holds, and the deleted files that the process keeps open."""
    sizes, folders = {}, [scratch]
    try:
        for folder in folders:
            with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
                for entry in entries:
                    folders += [entry.path] if entry.is_dir() else []
                    with suppress(FileNotFoundError):
                        sizes[entry.inode()] = entry.stat().st_size if entry.is_file() else 0
    except OSError:  # A folder that cannot be read could hide anything.
        return math.inf, 0
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if not (status := link.stat()).st_nlink:
                sizes[status.st_ino] = status.st_size
    return len(sizes), sum(sizes.values())


def _start(command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A session of its own, or Ctrl-C would kill it and look like the code's failure.
    return subprocess.Popen(command, 0, start_new_session=True, **pipes, **options)


def _kill(python: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        python.kill()


@contextmanager
def _filter_file() -> Iterator[IO[bytes]]:
    with TemporaryFile() as rules:
        os.pwrite(rules.fileno(), seccomp_filter(), 0)
        yield rules


def _python() -> str:
    return os.path.realpath(sys.executable)


def _packages() -> list[str]:
    return [path for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]


def _libraries() -> list[str]:
    """Returns what the code may read. The rest of /usr, or of a conda folder, may hold projects and tokens."""
    base = Path(sys.base_prefix).resolve()
    return list(dict.fromkeys([*_SYSTEM, str(base / "lib"), str(base / sys.platlibdir), _python(), *_packages()]))


def _variables(home: str) -> dict[str, str]:
    return {
        "HOME": home,
        # Without /proc, an interpreter cannot find libraries beside itself.
        "LD_LIBRARY_PATH": str(Path(sys.base_prefix).resolve() / "lib"),
        "PYTHONHASHSEED": "0",  # So that list(set(words)) has one order in every process.
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",
    }


def _worker_arguments(limits: Limits, cpu_seconds: float) -> list[str]:
    return [*map(str, (int(limits.memory_mib * _MIB), math.ceil(cpu_seconds), _OPEN_FILES)), *_packages()]
