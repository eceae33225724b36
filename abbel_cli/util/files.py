"""Stored folders: atomic writes, locks, manifests, and abbel's cache."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from abbel_cli.util.errors import AbbelError, UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.secrets import mask

_LOCK = ".lock"
_PATIENCE_S = 0.5  # Longer than `is_claimed` holds the lock.


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write a file or folder to. It is flushed to disk and renamed when the block succeeds."""
    draft = path.with_name(f".{path.name}.partial")
    discard(draft)
    try:
        yield draft
        for written in draft.rglob("*"):
            if written.is_file():  # safetensors makes its files private, whatever the umask.
                written.chmod(draft.stat().st_mode & 0o666)
            flush(written)
        flush(draft)
        draft.replace(path)
    except Exception as error:
        # safetensors and tokenizers raise the system's errors as their own.
        if isinstance(error, OSError | AbbelError) or not (code := re.search(r"\(os error (\d+)\)", str(error))):
            raise
        raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
    finally:
        discard(draft)


def flush(path: Path) -> None:
    """Makes a file, or a folder's list of names, outlast a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(mask(text), encoding="utf-8")


def remove(path: Path) -> None:
    """Deletes a file or folder, hiding it first, so that a kill cannot leave half of it under its name."""
    hidden = path.with_name(".removed.partial")
    discard(hidden)
    discard(path.rename(hidden))


def discard(path: Path) -> None:
    """Deletes a draft, of which a half does no harm."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def complete_lines(path: Path) -> Iterator[bytes]:
    """Yields the lines of an append-only log, without a last one that a kill cut short."""
    if path.exists():
        with path.open("rb") as log:
            yield from (line for line in log if line.endswith(b"\n"))


@contextmanager
def lock_folder(folder: Path, marker: str) -> Iterator[None]:
    """Holds an output folder for this process alone. It must be new, empty, or ours by its `marker` file."""
    try:
        created = not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / marker).exists() and any(not p.name.startswith(".") for p in folder.iterdir()):
            raise UserError(f"{folder} already holds other files; pass a new or empty folder as --out.")
        lock = FileLock(folder / _LOCK).acquire(timeout=_PATIENCE_S)
    except Timeout:
        raise UserError(f"Another abbel command is writing to {folder}; wait for it, or pass another --out.") from None
    except OSError as error:
        raise UserError(f"Cannot write to {folder} ({error.strerror}); pass another folder as --out.") from None
    try:
        with lock:
            yield
    finally:
        if created and all(path.name == _LOCK for path in folder.iterdir()):
            shutil.rmtree(folder)  # A command that was refused leaves nothing behind.


def is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / _LOCK).acquire(timeout=0):
            return False
    except Timeout:
        return True


def unused(stem: Path) -> Path:
    """Returns the first of STEM, STEM-2, STEM-3… that does not exist."""
    path, number = stem, 1
    while path.exists():
        number += 1
        path = stem.with_name(f"{stem.name}-{number}")
    return path


def cache_folder(*parts: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abbel", *parts)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder


def cache_for(kind: str, path: Path) -> Path:
    """Returns the folder for whatever is derived from one file."""
    return cache_folder(kind, f"{path.name[:40]}-{derive_seed(str(path.resolve())):016x}")


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Processes that want to make the same thing take turns, and the later ones find it made."""
    with FileLock(cache_folder("locks") / f"{derive_seed(str(path)):016x}"):
        yield


def read_manifest(file: Path, newest: int, keys: tuple[str, ...] = (), complaint: str = "") -> dict[str, Any]:
    """Returns the manifest. It refuses one that is newer than this abbel, or with `complaint`, one without the keys."""
    try:
        manifest = json.loads(file.read_bytes())
        if manifest["format"] > newest:
            raise UserError(f"{file.parent} has format version {manifest['format']}; upgrade abbel to open it.")
        return manifest | {key: manifest[key] for key in keys}
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(complaint or f"{file} was not written by abbel, or is damaged; use another folder.") from None
