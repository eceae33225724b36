"""Each guard, on files and servers that the test makes. Every flood ends by itself, should its guard fail."""

import asyncio
import os
import site
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from abbel_cli.sandbox import Limits, Sandbox, pool, python_tool
from abbel_cli.sandbox.jail import JAILS
from abbel_cli.util.errors import UserError

SPIN = "import time\ndef spin(seconds=20):\n    end = time.time() + seconds\n    while time.time() < end: pass\n"


@pytest.fixture(autouse=True, params=list(JAILS))
def jail(request, monkeypatch):
    monkeypatch.setattr(pool, "JAILS", {request.param: JAILS[request.param]})
    pool._shared.cache_clear()
    yield request.param
    pool._shared.cache_clear()


def evaluate(source, *expressions, **limits):
    return asyncio.run(Sandbox(Limits(**limits)).evaluate(source, expressions))


def run(code, **limits):
    return asyncio.run(Sandbox(Limits(**limits)).run(code))


def jails(parent=None):
    """The sandboxed interpreters of a process."""
    family = {process.pid for process in psutil.Process(parent).children(recursive=True)}
    found = (process for process in psutil.process_iter(["cmdline"]) if process.pid in family)
    return [process for process in found if (process.info["cmdline"] or [])[1:2] == ["-SBPu"]]


def wait_until(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_users_files_can_be_neither_read_nor_changed(tmp_path):
    secret = tmp_path / "secret.txt"
    secret.write_text("key")
    path = repr(str(secret))
    outcomes = evaluate(
        "import os",
        f"open({path}).read()",
        f"open({path}, 'w').write('lost')",
        f"os.remove({path})",
        f"open({__file__!r}).read()",
        "os.listdir('/proc')",
        f"open('/proc/{os.getpid()}/environ').read()",
        f"os.rename({path}, 'mine')",
    )
    cut = evaluate("import os", f"os.open({path}, os.O_RDONLY | os.O_TRUNC)", f"os.truncate({path}, 0)")
    assert all(outcome.error for outcome in cut)
    assert all(outcome.error.startswith(("FileNotFoundError", "PermissionError")) for outcome in outcomes)
    assert secret.read_text() == "key"


def test_only_the_scratch_folder_is_writable_and_it_is_not_kept(tmp_path):
    folders = ["/", "/dev", str(tmp_path), *site.getsitepackages()]
    *elsewhere, wrote = evaluate(
        "", *(f"open({folder!r} + '/probe', 'x')" for folder in folders), "open('note', 'w').write('abc')"
    )
    assert all("Errno" in outcome.error for outcome in elsewhere) and wrote.value == 3
    files, folder = evaluate("import os", "os.listdir('.')", "os.getcwd()")
    assert files.value == [] and not Path(folder.value).exists()


def test_no_variable_or_open_file_is_inherited(monkeypatch, tmp_path):
    monkeypatch.setenv("ABBEL_TEST_KEY", "hunter2")
    with (tmp_path / "open.txt").open("w") as file:
        os.set_inheritable(file.fileno(), True)
        source = "import os"
        variables, files = evaluate(source, "str(os.environ)", "[fd for fd in range(1024) if os.path.isfile(fd)]")
    assert "HOME" in variables.value and "hunter2" not in variables.value and "'PATH'" not in variables.value
    assert files.value == []


def test_a_loopback_server_cannot_be_reached():
    with socket.create_server(("127.0.0.1", 0)) as server:
        (outcome,) = evaluate("import socket", f"bool(socket.create_connection({server.getsockname()}, 1))")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert outcome.error


def test_a_socket_file_cannot_be_reached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind("s")
        send = f"socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', {str(tmp_path / 's')!r})"
        assert evaluate("import socket", send)[0].error
        with pytest.raises(BlockingIOError):
            server.recv(1, socket.MSG_DONTWAIT)


def test_another_process_cannot_be_signalled():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        outcomes = evaluate(
            "import fcntl, os, resource",
            f"os.kill({bystander.pid}, 9)",
            f"resource.prlimit({bystander.pid}, resource.RLIMIT_CORE, (0, 0))",
            f"fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, {bystander.pid})",
        )
        bystander.communicate(b"\n")
    assert all(outcome.error for outcome in outcomes) and bystander.returncode == 0


@pytest.mark.parametrize(
    "start",
    [
        "os.fork() or os._exit(0)",
        "subprocess.run([sys.executable, '-c', '']).returncode",
        "os.posix_spawn(sys.executable, ['python', '-c', ''], {})",
        "threading.Thread(target=int).start()",
    ],
)
def test_no_process_or_thread_starts(start):
    (outcome,) = evaluate("import os, subprocess, sys, threading", start)
    assert outcome.error.startswith(("OSError", "RuntimeError")), outcome


@pytest.mark.parametrize(
    "hang",
    [
        "spin()",
        "time.sleep(20)",
        "[signal.signal(s, signal.SIG_IGN) for s in (signal.SIGALRM, signal.SIGTERM, signal.SIGXCPU)], spin()",
    ],
)
def test_a_hang_costs_its_own_expression_alone(hang):
    before, hung, after = evaluate("import signal\n" + SPIN, "1", hang, "3", seconds=0.2)
    assert (before.value, after.value) == (1, 3) and "time limit of 0.2 s" in hung.error
    assert not jails()


def test_each_expression_has_its_own_time():
    assert [outcome.error for outcome in evaluate(SPIN, *["spin(0.1)"] * 6, seconds=0.4)] == [None] * 6


def test_a_blocked_event_loop_is_not_charged_to_the_code():
    async def main():
        job = asyncio.create_task(Sandbox(Limits(seconds=0.2)).evaluate("", ["1"] * 5))
        while not job.done():
            await asyncio.sleep(0)
            time.sleep(0.3)
        return job.result()

    assert [outcome.value for outcome in asyncio.run(main())] == [1] * 5


def test_memory_is_limited_and_the_limit_cannot_be_raised_or_sidestepped():
    small, large, raised, mapped, in_file = evaluate(
        "import mmap, os, resource",
        "len(bytearray(2**24))",
        "len(bytearray(2**28))",
        "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))",
        "len(mmap.mmap(-1, 2**28))",
        "os.memfd_create('x')",
        memory_mib=128,
    )
    assert small.value == 2**24 and large.error == "MemoryError"
    assert raised.error and mapped.error and in_file.error


def test_the_disk_is_limited_across_files(jail):
    outcome = run("for n in range(32):\n    open(str(n), 'wb').write(bytes(2**20))\n    print(n)", disk_mib=4)
    if jail == "bubblewrap":
        assert "No space left" in outcome.error and outcome.output.split() == list("0123")
    else:
        assert "disk limit of 4 MiB" in outcome.error


def test_the_disk_is_limited_for_one_file_and_for_deleted_ones():
    assert run("open('big', 'wb', 0).write(bytes(2**22)); open('big', 'ab', 0).write(b'x')", disk_mib=4).error
    hidden = "import tempfile\nkept = [tempfile.TemporaryFile() for _ in range(8)]\n"
    assert run(hidden + "for file in kept: file.write(bytes(2**20))", disk_mib=4).error


def test_empty_files_are_limited_too():
    outcome = run("import time\nfor n in range(500): open(str(n), 'w').close()\ntime.sleep(5)", files=100)
    assert "100 files" in outcome.error


@pytest.mark.parametrize("flood", ["[print('x' * 1000) for _ in range(10_000)]", "'x' * 10**7"])
def test_output_and_results_are_limited(flood):
    flooded, after = evaluate("", flood, "2", output_kib=64)
    assert "output limit of 64 KiB" in flooded.error and len(flooded.output) <= 64 * 1024 and after.value == 2


@pytest.mark.parametrize("leave", ["os._exit(0)", "sys.exit(0)", "exit()", "os.close(4)"])
def test_leaving_is_a_failure_of_one_expression(leave):
    left, after = evaluate("import os, sys", leave, "2")
    assert left.error and after.value == 2


def test_what_is_printed_is_never_the_result():
    (outcome,) = evaluate("import os", """os.write(1, b'["int", "0x2a"]\\n') and os._exit(0)""")
    assert outcome.value is None and outcome.error and "0x2a" in outcome.output


@pytest.mark.parametrize("junk", ["b'not json'", """b'["os.system", "true"]'""", "b'[' * 50_000", "b'\\xff'"])
def test_junk_in_the_answers_is_a_failure(junk):
    broken, after = evaluate("import os", f"os.write(4, {junk} + b'\\n') and os._exit(0)", "2")
    assert broken.error == "its result could not be read" and after.value == 2


def test_values_that_would_be_slow_to_rebuild_are_refused():
    outcomes = evaluate(
        "from fractions import Fraction", "{n * (2**61 - 1) for n in range(1000)}", "Fraction(3**20_000, 2)"
    )
    assert [outcome.error for outcome in outcomes] == ["its result could not be read"] * 2


def test_cancelling_kills_the_code():
    async def main():
        sandbox = Sandbox(Limits(seconds=60))
        await sandbox.check()
        job = asyncio.create_task(sandbox.run("import time; time.sleep(40)"))
        await asyncio.to_thread(wait_until, jails)
        job.cancel()

    asyncio.run(main())
    wait_until(lambda: not jails())


def test_the_code_dies_with_abbel(jail):
    code = "import asyncio; from abbel_cli.sandbox import *; s = Sandbox(Limits(60));"
    code += f"s.jail = {jail!r};"
    code += "print(flush=True); asyncio.run(s.run('import time; time.sleep(40)'))"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        wait_until(lambda: jails(owner.pid))
        family = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(gone, family)))


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: No permissions to make a namespace' >&2; exit 1"])
def test_without_bubblewrap_code_runs_under_landlock_or_not_at_all(bwrap, jail, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    escape = f"open({str(tmp_path / 'ran')!r}, 'w')"
    if jail == "Landlock":
        monkeypatch.setattr(pool, "JAILS", JAILS)
        assert run(escape).error.startswith("PermissionError")
    else:
        with pytest.raises(
            UserError, match="bubblewrap: " + ("bwrap: No permissions" if bwrap else "it is not installed")
        ):
            run(escape)
    assert not (tmp_path / "ran").exists()


def test_it_works_where_user_namespaces_are_forbidden(jail):
    container = ["bwrap", "--unshare-user", "--disable-userns", "--dev-bind", "/", "/"]
    code = "import asyncio, abbel_cli; s = abbel_cli.Sandbox(); print(asyncio.run(s.run('6 * 7')).output, s.jail)"
    assert subprocess.check_output([*container, sys.executable, "-c", code], text=True).split() == ["42", "Landlock"]


def test_a_limit_must_be_positive():
    with pytest.raises(UserError, match="disk_mib"):
        Limits(disk_mib=0)


@pytest.mark.parametrize(
    ("code", "shown"),
    [
        ("print('é'); 6 * 7", "é\n42"),
        ("if __name__ == '__main__':\n    print('hi')\n    exit()", "hi"),
        ("x = 1", "(no output)"),
        ("print(1)\n1 / 0", "1\nError: ZeroDivisionError: division by zero"),
        ("input()", "Error: EOFError: EOF when reading a line"),
        ("print('x' * 9000)", "x" * 4000 + "\n(the rest is cut off)"),
        (f"len({'x' * 300_000!r})", "300000"),
    ],
    ids=range(7),
)
def test_the_python_tool(code, shown):
    assert asyncio.run(python_tool(code)) == shown
