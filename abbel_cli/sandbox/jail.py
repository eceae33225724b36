"""What sandboxed code can see and use, as a bubblewrap command."""

import math
import os
import shutil
import site
import sys
from dataclasses import dataclass
from pathlib import Path

from abbel_cli.errors import UserError

SCRATCH = "/tmp"
_HOME = "/tmp/sandbox"  # Empty even where Python itself is installed under /tmp.
HOW_TO_GET = (
    "install bubblewrap 0.7 or newer (`apt install bubblewrap`, or `conda install -c conda-forge bubblewrap`) "
    "on a Linux machine that allows user namespaces, as docs/sandbox.md explains"
)
_MIB = 2**20
_OPEN_FILES = 64
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache", "/usr/share/zoneinfo")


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


def command(limits: Limits, cpu_seconds: float, filter_fd: int, info_fd: int) -> list[str]:
    """Starts worker.py. `cpu_seconds` ends it even if the process that watches it is suspended."""
    bwrap = shutil.which("bwrap") if sys.platform == "linux" else None
    if bwrap is None:
        raise UserError(f"Code from models and datasets runs only in a sandbox, and there is none here; {HOW_TO_GET}.")
    python, base = os.path.realpath(sys.executable), Path(sys.base_prefix).resolve()
    packages = [path for path in (*site.getsitepackages(), site.getusersitepackages()) if path in sys.path]
    # Libraries only. The rest of /usr, or of a conda folder, may hold the user's projects and tokens.
    shown = dict.fromkeys([*_SYSTEM, str(base / "lib"), str(base / sys.platlibdir), python, *packages])
    variables = {
        "HOME": _HOME,
        "LD_LIBRARY_PATH": str(base / "lib"),  # Without /proc, an interpreter cannot find libraries beside itself.
        "PYTHONHASHSEED": "0",  # So that list(set(words)) has one order in every process.
        "PYTHONUTF8": "1",
        "OMP_NUM_THREADS": "1",
    }
    return [
        *(bwrap, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"),
        *("--as-pid-1", "--die-with-parent", "--new-session", "--hostname", "sandbox"),
        *("--seccomp", str(filter_fd), "--info-fd", str(info_fd)),
        *("--size", str(int(limits.disk_mib * _MIB)), "--tmpfs", SCRATCH, "--dir", _HOME, "--chdir", _HOME),
        *(word for path in shown for word in ("--ro-bind-try", path, path)),
        *("--ro-bind", str(Path(__file__).with_name("worker.py")), "/worker.py"),
        *("--dev-bind", "/dev/null", "/dev/null", "--remount-ro", "/"),
        *(word for name, value in variables.items() for word in ("--setenv", name, value)),
        *(python, "-SBPu", "/worker.py"),
        *map(str, (int(limits.memory_mib * _MIB), math.ceil(cpu_seconds), _OPEN_FILES, *packages)),
    ]
