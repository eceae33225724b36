"""Starting, finding and stopping a server in the background. Its port is its name."""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from pydantic import BaseModel, ValidationError

from abbel_cli.retrieval.base import ServerSettings
from abbel_cli.retrieval.client import RetrieverClient
from abbel_cli.util import files
from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.files import cache_folder, exclusive
from abbel_cli.util.progress import Progress

_STOP_PATIENCE_S = 10


class Record(BaseModel):
    """A server that `up` started."""

    format: int = 1
    pid: int
    started: float
    """With the pid, it tells the server from a later process that was given the same number."""
    settings: ServerSettings
    corpus: str | None

    @classmethod
    def running(cls, port: int) -> "Record | None":
        with suppress(FileNotFoundError, ValidationError, psutil.Error):
            record = cls.model_validate_json(_file(port, "json").read_bytes())
            process = psutil.Process(record.pid)
            if abs(_started(process) - record.started) < 0.5 and process.status() != psutil.STATUS_ZOMBIE:
                return record
        return None


def _started(process: psutil.Process) -> float:
    """Seconds after boot, which setting the clock does not change."""
    return process.create_time() - psutil.boot_time()


def _file(port: int, suffix: str) -> Path:
    """Machines that share a home folder each have their own."""
    return cache_folder("servers", socket.gethostname()) / f"{port}.{suffix}"


def client_for(port: int, key_env: str | None = None) -> RetrieverClient:
    settings = record.settings if (record := Record.running(port)) else ServerSettings(port=port)
    return RetrieverClient(settings.url, key_env or settings.key_env)


async def status(port: int, key_env: str | None = None) -> dict[str, Any] | None:
    async with client_for(port, key_env) as client:
        about = await client.health()
    log = {"log": str(_file(port, "log"))} if Record.running(port) else {}
    return about and {"url": f"{client.url}/retrieve", **about, **log}


async def up(settings: ServerSettings, progress: Progress) -> dict[str, Any]:
    """Builds the index if need be, starts the server, and returns its status once it answers queries."""
    from abbel_cli.retrieval.indexes import find_or_build
    from abbel_cli.retrieval.server import listen

    port, client = settings.port, RetrieverClient(settings.url, settings.key_env)
    other = f"Port {port} already has a retriever with other settings or passages; "
    other += f"stop it with `abbel retriever down --port {port}`, or pass another --port."
    with exclusive(_file(port, "json")):
        if (record := Record.running(port)) is None:
            listen(settings).close()
        elif record.settings != settings:
            raise UserError(other)
        corpus = find_or_build(settings, progress).corpus
        digest = corpus.digest if corpus else None
        if record is None:
            await _start(settings, digest, client, progress)
        elif record.corpus != digest:
            raise UserError(other)
    async with client:
        await client.search_once("ready", 1)
    return await status(port) or {"url": f"{client.url}/retrieve"}


async def _start(settings: ServerSettings, digest: str | None, client: RetrieverClient, progress: Progress) -> None:
    values = {name.replace("_", "-"): value for name, value in settings.model_dump(exclude_defaults=True).items()}
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in values.items()]
    log = _file(settings.port, "log")
    with log.open("wb") as output:
        command = [sys.executable, "-P", "-m", "abbel_cli", "serve-retriever", *flags]
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        record = Record(pid=child.pid, started=_started(psutil.Process(child.pid)), settings=settings, corpus=digest)
        files.write_text(_file(settings.port, "json"), record.model_dump_json())
        progress.begin("Starting the server")
        await _until_ready(child, log, client, progress)
    except BaseException:
        child.kill()
        child.wait()
        _file(settings.port, "json").unlink(missing_ok=True)
        raise


async def _until_ready(child: subprocess.Popen, log: Path, client: RetrieverClient, progress: Progress) -> None:
    told = False
    async with client:
        while child.poll() is None:
            about = await client.health()
            if not told and (notes := [line for line in _lines(log) if line.startswith("The index needs")]):
                progress.note(notes[0])
                told = True
            if about and about.get("pid") == child.pid:
                return
            await asyncio.sleep(0.05)
    if errors := [line for line in _lines(log) if line.startswith("Error: ")]:
        raise (UserError if child.returncode == UserError.exit_code else AbbelError)(errors[-1].removeprefix("Error: "))
    raise AbbelError(f"The server stopped with status {child.returncode} before it was ready; see {log}.")


def _lines(log: Path) -> list[str]:
    return [line.decode(errors="replace").strip() for line in files.complete_lines(log)]


def down(port: int) -> bool:
    """Stops the server that `up` started on this port, and nothing else. False if there is none."""
    if record := Record.running(port):
        with suppress(psutil.NoSuchProcess):
            process, deadline = psutil.Process(record.pid), time.monotonic() + _STOP_PATIENCE_S
            process.terminate()
            while Record.running(port):
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.05)
    _file(port, "json").unlink(missing_ok=True)
    return record is not None
