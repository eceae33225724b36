"""Rows from the files that people bring, each with its location for error messages."""

import gzip
import io
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import IO, Any, AnyStr, cast

from abbel_cli.data.tables import table_rows
from abbel_cli.errors import UserError, first_line

Row = dict[str, Any]
Located = tuple[str, Row]
MAX_ROW_BYTES = 2**24
MAX_JSON_BYTES = 2**30
"""For a `.json` file, which is read whole."""
MAX_DEPTH = 64


def read_records(path: Path, columns: Collection[str] = ()) -> Iterator[Located]:
    """Each row, after a location such as "FILE, line 3". The file's name gives its format, and may end in `.gz`.

    `columns` names some that are expected, which tells a table's header from a title above it.
    """
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    with open_bytes(path) as stream:
        if reader is None:
            raise UserError(f"Cannot tell the format of {path}; its name must end in {', '.join(_READERS)}.")
        yield from _table(path, stream, columns) if reader is _table else reader(path, stream)


def read_table(path: Path, columns: Collection[str]) -> Iterator[Located]:
    """The rows of a CSV file of any name."""
    with open_bytes(path) as stream:
        yield from _table(path, stream, columns)


def read_hub(name: str, split: str, config: str | None = None) -> Iterator[Located]:
    """The rows of one split of a Hugging Face dataset."""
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
    """A file's content, unzipped if its name ends in `.gz`. Failures to read it become the user's errors."""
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
    """A file without line ends is refused before it fills the memory."""
    for number in count(1):
        if not (line := stream.readline(MAX_ROW_BYTES + 1)):
            return
        if len(line) > MAX_ROW_BYTES:
            raise UserError(f"{path}, line {number} is over the 16 MiB limit for a row; put each on its own line.")
        yield line


def parse_line(where: str, line: bytes) -> Row:
    """One line of JSONL."""
    try:
        return _object(where, json.loads(line.decode("utf-8-sig")))
    except json.JSONDecodeError as error:
        fix = "name a file of one array .json" if line.startswith(b"[") else "each line must hold one whole object"
        raise UserError(f"{where} is not valid JSON ({error.msg}); {fix}.") from None
    except (RecursionError, ValueError) as error:
        raise _unreadable(where, error) from None


def _object(where: str, value: Any) -> Row:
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
    """An array, one object, or JSONL under this name, as `datasets` writes it."""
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
