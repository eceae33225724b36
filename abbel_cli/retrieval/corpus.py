"""A corpus of passages, read by offset. It is checked once, and never held in memory."""

import hashlib
import json
import os
import shutil
import weakref
from array import array
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from abbel_cli.retrieval.base import CORPUS_FILE, Passage, contents
from abbel_cli.util import files
from abbel_cli.util.errors import ServiceError, UserError
from abbel_cli.util.files import cache_for, exclusive
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import Record, lines_of, open_bytes, parse_line, read_records, unpacked

FORMAT = 2
"""Of the cached copy and offsets, which are made again when it changes."""
_TABLES = (".csv", ".tsv", ".parquet", ".json")


class Corpus:
    """Row i is the file's i-th passage. Other formats than plain JSONL are first copied into the cache as that."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self.path = path = corpus_file(path)
        with open_bytes(path):
            stamp = [FORMAT, *_stamp(path.stat())]
        self.cache = cache_for("corpora", path)
        is_table = path.name.lower().removesuffix(".gz").endswith(_TABLES)
        self._lines = self.cache / CORPUS_FILE if is_table or path.suffix.lower() in (".gz", ".tar") else path
        record = self.cache / "corpus.json"
        with exclusive(record):
            if not record.exists() or json.loads(record.read_bytes())["stamp"] != stamp:
                progress.begin(f"Checking {path.name}")
                record.unlink(missing_ok=True)
                if self._lines != path:
                    self._copy(is_table)
                files.write_text(record, json.dumps({"stamp": stamp, "digest": self._scan()}))
            self.digest: str = json.loads(record.read_bytes())["digest"]
            self._offsets = np.asarray(np.load(self.cache / "offsets.npy", mmap_mode="r"))
            self._file = os.open(self._lines, os.O_RDONLY)
        weakref.finalize(self, os.close, self._file)
        self._opened = _stamp(os.fstat(self._file))

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Passage:
        start, end = self._offsets[row : row + 2].tolist()
        return _passage("", parse_line("", os.pread(self._file, end - start, start)), row)

    def chunks(self, size: int) -> Iterator[list[str]]:
        """Yields every passage's contents, in order."""
        for start in range(0, len(self), size):
            self.check_unchanged()
            yield [self[row]["contents"] for row in range(start, min(start + size, len(self)))]

    def check_unchanged(self) -> None:
        if _stamp(os.fstat(self._file)) != self._opened:
            raise ServiceError(f"{self.path} was edited while in use; start the retriever again.")

    def _copy(self, is_table: bool) -> None:
        with files.atomic_write(self._lines) as draft, draft.open("wb") as copy:
            if is_table:
                for row, (where, values) in enumerate(read_records(self.path, ["contents", "text"])):
                    copy.write(json.dumps(_passage(where, values, row)).encode() + b"\n")
            else:
                with unpacked(self.path) as (content, _):
                    shutil.copyfileobj(content, copy)

    def _scan(self) -> str:
        """Checks every line and store where it starts. Returns a digest of the passages' text alone."""
        offsets, position, digest = array("q"), 0, hashlib.sha256()
        with self._lines.open("rb") as lines:
            for number, line in enumerate(lines_of(self.path, lines), 1):
                if line.strip():
                    where = f"{self.path}, line {number}"
                    text = _passage(where, parse_line(where, line), len(offsets))["contents"]
                    try:
                        digest.update(text.encode() + b"\0")
                    except UnicodeEncodeError:
                        raise UserError(f"{where} holds half of an escaped character; correct it.") from None
                    offsets.append(position)
                position += len(line)
        if not offsets:
            raise UserError(f"{self.path} holds no passages; pass a file with one on each line.")
        offsets.append(position)
        with files.atomic_write(self.cache / "offsets.npy") as draft, draft.open("wb") as file:
            np.save(file, np.frombuffer(offsets, np.int64))
        return digest.hexdigest()


def corpus_file(path: Path) -> Path:
    return path / CORPUS_FILE if path.is_dir() else path


def _stamp(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


def _passage(where: str, values: Record, row: int) -> Passage:
    values = values if "contents" in values else {name.strip().lower(): value for name, value in values.items()}
    text = values.get("contents")
    if text is None and isinstance(values.get("text"), str):
        text = contents(str(values.get("title") or ""), values["text"])
    if not isinstance(text, str):
        raise UserError(f"{where} has no passage; give it `contents`, or `title` and `text`, as text.")
    return {"id": str(values.get("id", row)), "contents": text}
