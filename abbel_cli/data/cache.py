"""Where abbel keeps what it can make again, so that it never writes beside a user's files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from abbel_cli.seeds import derive_seed


def cache_folder(*parts: str) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "abbel", *parts)
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder


def cache_for(kind: str, path: Path) -> Path:
    """The folder for whatever is derived from one file."""
    return cache_folder(kind, f"{path.name[:40]}-{derive_seed(str(path.resolve())):016x}")


@contextmanager
def one_at_a_time(path: Path) -> Iterator[None]:
    """Processes that want to make the same thing take turns, and the later ones find it made."""
    with FileLock(cache_folder("locks") / f"{derive_seed(str(path)):016x}"):
        yield
