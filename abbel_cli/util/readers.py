"""Rows from the files that people bring, each with its location for error messages."""

import gzip
import io
import json
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path, PurePosixPath
from typing import IO, Any, AnyStr, cast

from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.tables import table_rows

Record = dict[str, Any]
Located = tuple[str, Record]
MAX_ROW_BYTES = 2**24
MAX_JSON_BYTES = 2**30
"""For a `.json` file, which is read whole."""
MAX_DEPTH = 64


def read_records(path: Path, columns: Collection[str] = ()) -> Iterator[Located]:
    """Yields each row, after a location such as "FILE, line 3". The file's name gives its format, and may end in `.gz`.

    `columns` names some that are expected, which tells a table's header from a title above it.
    """
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    with open_bytes(path) as stream:
        if reader is None:
            raise UserError(f"Cannot tell the format of {path}; its name must end in {', '.join(_READERS)}.")
        yield from _table(path, stream, columns) if reader is _table else reader(path, stream)


def read_table(path: Path, columns: Collection[str]) -> Iterator[Located]:
    """Yields the rows of a CSV file of any name."""
    with open_bytes(path) as stream:
        yield from _table(path, stream, columns)


def read_hub(name: str, split: str, config: str | None = None) -> Iterator[Located]:
    """Yields the rows of one split of a Hugging Face dataset."""
    import datasets

    label = " ".join(filter(None, [name, config, split]))
    try:
        rows = datasets.load_dataset(name, config, split=split)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(f"Cannot load {label} ({first_line(error)}); check the name, or use a local copy.") from None
    for number, row in enumerate(rows, 1):
        yield f"{label}, row {number}", row


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Yields a file's content, unzipped if its name ends in `.gz`. Failures to read it become the user's errors."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
            yield cast(IO[bytes], stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is not a whole gzip file ({error}); download or compress it again.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"Cannot read {error.filename} ({error.strerror}); check the path.") from None


def lines_of(path: Path, stream: IO[AnyStr]) -> Iterator[AnyStr]:
    """Yields the lines. A file without line ends is refused before it fills the memory."""
    for number in count(1):
        if not (line := stream.readline(MAX_ROW_BYTES + 1)):
            return
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{path}, line {number} is over the 16 MiB limit for a row; put each on its own line.")
        yield line


def parse_line(where: str, line: bytes) -> Record:
    """Parses one line of JSONL."""
    try:
        return _object(where, json.loads(line.decode("utf-8-sig")))
    except json.JSONDecodeError as error:
        fix = "name a file of one array .json" if line.startswith(b"[") else "each line must hold one whole object"
        raise UserError(f"{where} is not valid JSON ({error.msg}); {fix}.") from None
    except (RecursionError, ValueError) as error:
        raise _unreadable(where, error) from None


def _object(where: str, value: Any) -> Record:
    if not isinstance(value, dict):
        raise UserError(f"{where} is not a JSON object; each row must look like {{...}}.")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        held = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in held if isinstance(item, (dict, list))]):
            return value
    raise _too_deep(where)


def _too_deep(where: object) -> UserError:
    return UserError(f"{where} nests over the limit of {MAX_DEPTH} deep; is it the right file?")


def _unreadable(where: object, error: Exception) -> UserError:
    if isinstance(error, RecursionError):
        return _too_deep(where)
    if isinstance(error, UnicodeDecodeError):
        return UserError(f"{where} is not UTF-8 text; save the file as UTF-8.")
    return UserError(f"{where} holds a number of thousands of digits; put it in quotes.")


def _json_lines(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    for number, line in enumerate(lines_of(path, stream), 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield where, parse_line(where, line)


def _json(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    """Reads an array, one object, or JSONL under this name, as `datasets` writes it."""
    if stream.seek(MAX_JSON_BYTES) and stream.read(1):
        raise UserError(f"{path} is over the 1 GiB limit for .json files; save it as JSONL, which has no such limit.")
    stream.seek(0)
    try:
        value = json.load(stream)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}); correct it.") from None
        stream.seek(0)
        yield from _json_lines(path, stream)
        return
    except (RecursionError, ValueError) as error:
        raise _unreadable(path, error) from None
    for number, row in enumerate(value if isinstance(value, list) else [value], 1):
        where = f"{path}, item {number}"
        yield where, _object(where, row)


def _table(path: Path, stream: IO[bytes], columns: Collection[str]) -> Iterator[Located]:
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
    return table_rows(path, lines_of(path, text), columns, MAX_ROW_BYTES)


def _parquet(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = (row for batch in parquet.ParquetFile(stream).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}); copy it again.") from None


_READERS: dict[str, Callable[..., Iterator[Located]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}


_TAR_MAGIC = slice(257, 262)


@contextmanager
def unpacked(path: Path) -> Iterator[tuple[IO[bytes], int | None]]:
    """Yields the content of a plain file, a gzipped one or a tar of one file, with its size where a header gives it."""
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
