"""Rows from the files that people bring, each with its location for error messages."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from abbel_cli.errors import UserError, first_line

Row = dict[str, Any]
Located = tuple[str, Row]
_MAX_CELL = 2**31 - 1


def read_records(path: Path) -> Iterator[Located]:
    """Each row, after a location such as "FILE, line 3". The file's name gives its format, and may end in `.gz`."""
    reader = _READERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
    with open_bytes(path) as stream:
        if reader is None:
            raise UserError(f"Cannot tell the format of {path}; its name must end in {', '.join(_READERS)}.")
        yield from reader(path, stream)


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


def parse_line(where: str, line: bytes) -> Row:
    """One line of JSONL."""
    try:
        return _object(where, json.loads(line.decode("utf-8-sig")))
    except UnicodeDecodeError:
        raise UserError(f"{where} is not UTF-8 text; save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        fix = "name a file of one array .json" if line.startswith(b"[") else "each line must hold one whole object"
        raise UserError(f"{where} is not valid JSON ({error.msg}); {fix}.") from None


def _object(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where} is not a JSON object; each row must look like {{...}}.")
    return value


def _json_lines(path: Path, lines: Iterable[bytes]) -> Iterator[Located]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            where = f"{path}, line {number}"
            yield where, parse_line(where, line)


def _json(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    """An array, one object, or JSONL under this name, as `datasets` writes it."""
    content = stream.read()
    try:
        value = json.loads(content)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}, line {error.lineno} is not valid JSON ({error.msg}); correct it.") from None
        yield from _json_lines(path, content.split(b"\n"))
        return
    for number, row in enumerate(value if isinstance(value, list) else [value], 1):
        where = f"{path}, item {number}"
        yield where, _object(where, row)


def _table(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    """Column names are trimmed and lower-cased. The separator is whichever the header has most of."""
    csv.field_size_limit(_MAX_CELL)
    text = io.TextIOWrapper(stream, encoding="utf-8-sig", newline="")
    separator = max(",\t;", key=next((line for line in text if line.strip()), "").count)
    text.seek(0)
    reader = csv.reader(text, delimiter=separator, strict=True, skipinitialspace=True)
    header: list[str] = []
    where = f"{path}, line 1"
    try:
        for cells in reader:
            if not any(cell.strip() for cell in cells):
                pass
            elif not header:
                header = [cell.strip().lower() for cell in cells]
                if twice := next((name for name in header if name and header.count(name) > 1), None):
                    raise UserError(f"{where} names the column {twice!r} twice; rename one.")
            elif any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{where} has {len(cells)} cells but the header has {len(header)}; "
                    f"put the column names first, and quote cells that contain {separator!r}."
                )
            else:
                yield where, {name: cell for name, cell in zip(header, cells) if name}
            where = f"{path}, line {reader.line_num + 1}"
    except csv.Error as error:
        raise UserError(f"{where} is not valid CSV ({error}); check its quotes.") from None


def _parquet(path: Path, stream: IO[bytes]) -> Iterator[Located]:
    import pyarrow
    from pyarrow import parquet

    try:
        rows = (row for batch in parquet.ParquetFile(stream).iter_batches(1024) for row in batch.to_pylist())
        for number, row in enumerate(rows, 1):
            yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}); copy it again.") from None


_READERS = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
}
