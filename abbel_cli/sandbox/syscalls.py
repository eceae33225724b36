"""The system calls that sandboxed code may make, as a seccomp filter. All others fail.

Left out on purpose: whatever starts a process or a thread (RLIMIT_NPROC does not bind root, and this does), holds
memory outside the address space (memfd, System V IPC, io_uring), opens a network socket, changes a file's owner or
mode (root owns the real /dev/null), or undoes the jail (prctl, unshare, mount, ptrace).
"""

import ctypes
import errno
import os
import struct
from functools import cache
from tempfile import TemporaryFile

from abbel_cli.util.errors import UserError

_ALLOWED = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 flock pipe pipe2
    stat lstat fstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getdents getdents64 getcwd chdir fchdir mkdir mkdirat rmdir unlink unlinkat rename renameat renameat2
    ftruncate fsync fdatasync umask
    brk mmap munmap mremap mprotect madvise msync
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend sigaltstack restart_syscall alarm setitimer getitimer pause
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait socketpair getsockname recvfrom
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time times getrusage
    getpid getppid gettid getuid geteuid getgid getegid uname sysinfo getrandom getrlimit setrlimit
    futex sched_yield sched_getaffinity arch_prctl set_tid_address set_robust_list rseq execve exit exit_group
"""
_ALL_BITS = 2**64 - 1
# Opening for reading must not truncate: the first versions of Landlock would allow that anywhere.
_OPEN_MODES = [(os.O_TRUNC, 0), (0b11, os.O_WRONLY), (0b11, os.O_RDWR)]
_FCNTL = (0, 1, 2, 3, 4, 5, 6, 7, 1030)  # Duplicating, flags and locks; nothing that sends signals.
_IOCTL = (0x5401, 0x5413, 0x5421, 0x5450, 0x5451)  # Asking for a terminal, blocking, and closing on exec.
_ALLOWED_IF = {
    "open": [(1, *mode) for mode in _OPEN_MODES],
    "openat": [(2, *mode) for mode in _OPEN_MODES],
    "fcntl": [(1, 2**32 - 1, command) for command in _FCNTL],
    "ioctl": [(1, 2**32 - 1, request) for request in _IOCTL],
    "prlimit64": [(0, 2**32 - 1, 0)],  # Of this process only.
    "sendto": [(4, _ALL_BITS, 0)],  # To no address, so only within its own pair of sockets.
}
"""Calls that could reach other processes or files, each with its allowed cases: an argument, a mask and a value."""
_ALLOW, _FAIL_WITH = 0x7FFF0000, 0x00050000
_MASKED_EQUAL = 7


@cache
def seccomp_filter() -> bytes:
    """Returns the compiled filter for this processor. It passes over names that the processor lacks."""
    try:
        library = ctypes.CDLL("libseccomp.so.2")
    except OSError:
        raise UserError(
            "The sandbox needs libseccomp; run `apt install libseccomp2`, or your system's equal."
        ) from None
    library.seccomp_init.restype = ctypes.c_void_p
    # ENOSYS, since the C library then falls back on an older call where there is one.
    rules = ctypes.c_void_p(library.seccomp_init(_FAIL_WITH | errno.ENOSYS))
    for name in _ALLOWED.split():
        library.seccomp_rule_add(rules, _ALLOW, library.seccomp_syscall_resolve_name(name.encode()), 0)
    for name, cases in _ALLOWED_IF.items():
        number = library.seccomp_syscall_resolve_name(name.encode())
        for argument, mask, value in cases:
            library.seccomp_rule_add_array(
                rules, _ALLOW, number, 1, struct.pack("IIQQ", argument, _MASKED_EQUAL, mask, value)
            )
    with TemporaryFile() as compiled:
        library.seccomp_export_bpf(rules, compiled.fileno())
        library.seccomp_release(rules)
        compiled.seek(0)
        return compiled.read()
