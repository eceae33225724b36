"""Unpacking a corpus. Wiki-18's `.jsonl.gz` is really a gzipped tar, which gunzip alone leaves broken."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO

from abbel_cli.data.records import open_bytes
from abbel_cli.errors import UserError, first_line

_TAR_MAGIC = slice(257, 262)


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], int | None]]:
    """The content of a plain file, a gzipped one or a tar of one file, with its size where a header gives it."""
    with open_bytes(path) as stream:
        is_tar = stream.read(512)[_TAR_MAGIC] == b"ustar"
        stream.seek(0)
        if not is_tar:
            yield stream, None
            return
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                members = (m for m in archive if m.isfile() and not PurePosixPath(m.name).name.startswith("."))
                member = next(members, None)
                if member and (content := archive.extractfile(member)):
                    yield content, member.size
                if not member or next(members, None):
                    raise UserError(f"{path} must hold exactly one file; unpack it and name the corpus inside.")
        except tarfile.TarError as error:
            raise UserError(f"{path} is not a whole tar file ({first_line(error)}); download it again.") from None
        stream.read()  # gzip checks its checksum at the very end.
