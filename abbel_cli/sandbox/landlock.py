"""Confines this process with Landlock and seccomp, then runs worker.py in it. It is started as a script.

Unlike bubblewrap it needs no namespaces, which containers usually forbid.
"""

import ctypes
import json
import os
import resource
import signal
import struct
import sys

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every processor.
_SET_PDEATHSIG, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 1, 22, 38
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR = 1, 2, 4, 8
_REMOVE, _MAKE_DIR, _MAKE_FILE, _REFER, _TRUNCATE = 0x30, 0x80, 0x100, 0x2000, 0x4000
_OF_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_RIGHTS_BY_VERSION = {1: 13, 2: 14, 3: 15, 4: 15}

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int, what: str) -> int:
    if result < 0:
        sys.exit(f"{what} ({os.strerror(ctypes.get_errno())})")
    return result


def _prctl(option: int, value: int, pointer: object = None) -> None:
    zero = ctypes.c_ulong(0)
    _checked(_libc.prctl(option, ctypes.c_ulong(value), pointer, zero, zero), "the kernel refuses prctl")


def _restrict_files(readable: list[str]) -> None:
    """Allows reading those paths, and anything but running programs in the working folder."""
    version = _checked(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), 1), "the kernel offers no Landlock")
    handled = 2 ** _RIGHTS_BY_VERSION.get(version, 16) - 1
    ruleset = _checked(_libc.syscall(_CREATE_RULESET, struct.pack("Q", handled), ctypes.c_size_t(8), 0), "no ruleset")
    writing = _READ_FILE | _READ_DIR | _WRITE_FILE | _REMOVE | _MAKE_DIR | _MAKE_FILE | _REFER | _TRUNCATE
    for path, rights in {**dict.fromkeys(readable, _READ_FILE | _READ_DIR), ".": writing, os.devnull: writing}.items():
        if os.path.exists(path):  # noqa: PTH110
            allowed = rights & handled & (handled if os.path.isdir(path) else _OF_FILES)  # noqa: PTH112
            descriptor = os.open(path, os.O_PATH)
            _checked(_libc.syscall(_ADD_RULE, ruleset, 1, struct.pack("=Qi", allowed, descriptor), 0), "no rule")
            os.close(descriptor)
    _checked(_libc.syscall(_RESTRICT_SELF, ruleset, 0), "Landlock refuses its rules")
    os.close(ruleset)


def confine(parent: int, readable: list[str], filter_fd: int, file_bytes: int) -> None:
    _prctl(_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit("abbel has gone")
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes))
    _checked(_libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)), "capabilities cannot be dropped")
    _prctl(_SET_NO_NEW_PRIVS, 1)
    _restrict_files(readable)
    instructions = ctypes.create_string_buffer(code := os.pread(filter_fd, 2**16, 0))
    os.close(filter_fd)
    _prctl(_SET_SECCOMP, 2, struct.pack("HP", len(code) // 8, ctypes.addressof(instructions)))


if __name__ == "__main__":
    with open(sys.argv[2], "rb") as file:  # noqa: PTH123
        worker = compile(file.read(), "/worker.py", "exec")
    confine(**json.loads(sys.argv[1]))
    del sys.argv[:2]
    exec(worker, {"__name__": "__main__"})
