"""From settings to an index that can be searched: found, or built, and checked against its corpus."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import psutil

from abbel_cli.retrieval.base import DEFAULT_ENCODER, Index, IndexSettings, memory_note
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.util import files
from abbel_cli.util.concurrency import in_background
from abbel_cli.util.errors import UserError, first_line, require
from abbel_cli.util.files import exclusive, read_manifest
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.progress import Progress

if TYPE_CHECKING:
    from abbel_cli.retrieval.encoder import Encoder

FORMAT = 2
MANIFEST = "index.json"


@dataclass
class StoredIndex:
    """An index on disk. Finding one that is already built imports neither torch nor FAISS."""

    path: Path
    kind: Literal["bm25", "dense", "lucene"]
    corpus: Corpus | None
    settings: IndexSettings
    encoder_name: str
    version: int = FORMAT

    @cached_property
    def encoder(self) -> "Encoder":
        require("faiss", "faiss-cpu")
        from abbel_cli.retrieval.encoder import Encoder

        return Encoder(self.encoder_name)

    def load(self, progress: Progress) -> Index:
        parts = list(self.path.iterdir()) if self.path.is_dir() else [self.path]
        progress.note(memory_note(size := sum(part.stat().st_size for part in parts)))
        progress.begin("Loading the index")
        if self.kind == "lucene":
            from abbel_cli.retrieval.lucene import LuceneIndex

            return LuceneIndex(self.path, self.corpus)
        assert self.corpus
        try:
            if self.kind == "bm25":
                from abbel_cli.retrieval.bm25 import Bm25Index

                if self.version == 1:
                    progress.note(f"{self.path} knows accented and Chinese words only whole; delete it to rebuild.")
                return Bm25Index(self.path, self.corpus, self.version)
            if size < psutil.virtual_memory().available:
                in_background(lambda: _read_ahead(parts))
            encoder = self.encoder
            from abbel_cli.retrieval.dense import DenseIndex

            return DenseIndex(self.path, self.corpus, encoder, self.settings.nprobe)
        except (FileNotFoundError, ValueError, EOFError) as error:
            raise UserError(f"The index {self.path} is damaged ({first_line(error)}); delete it to rebuild.") from None

    def build(self, corpus: Corpus, progress: Progress) -> None:
        manifest = {"format": FORMAT, "method": self.kind, "passages": len(corpus), "corpus": corpus.digest}
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(self.path) as draft:
            draft.mkdir()
            if self.kind == "bm25":
                from abbel_cli.retrieval import bm25

                bm25.build(corpus, draft, progress)
            else:
                encoder, compression = self.encoder, self.settings.compression or "flat"
                from abbel_cli.retrieval import dense

                dense.build(corpus, draft, encoder, compression, progress)
                manifest |= {"encoder": self.encoder_name, "compression": compression}
            (draft / MANIFEST).write_text(json.dumps(manifest, indent=2))


def _read_ahead(parts: list[Path]) -> None:
    """Reads the files into the page cache while the encoder loads. A search would fault them in slowly."""
    block = bytearray(2**24)
    for part in parts:
        with part.open("rb", buffering=0) as file:
            while file.readinto(block):
                pass


def find_or_build(settings: IndexSettings, progress: Progress) -> StoredIndex:
    """Returns the index. One in the cache follows its corpus; one that the user named is refused, never replaced."""
    named, encoder = settings.index, settings.encoder or DEFAULT_ENCODER
    method = settings.method or ("dense" if settings.encoder or settings.compression else None)
    corpus = Corpus(settings.corpus, progress) if settings.corpus else None
    if named and any(named.glob("segments_*")):
        _expect(named, "method", "bm25", method)
        return StoredIndex(named, "lucene", corpus, settings, encoder)
    if corpus is None:
        raise UserError("Say which passages to search with --corpus; `abbel prepare-data` can write them.")
    if named and named.is_file():
        _expect(named, "method", "dense", method)
        if settings.compression:
            raise UserError(f"{named} is already built; drop --compression, or name a new folder as --index.")
        return StoredIndex(named, "dense", corpus, settings, encoder)
    if named and not named.exists() and named.suffix in (".index", ".faiss"):
        raise UserError(f"There is no FAISS file {named}; check the path, or name a folder to build an index in.")
    cached = f"dense-{settings.compression or 'flat'}-{derive_seed(encoder):016x}" if method == "dense" else "bm25"
    stored = StoredIndex(named or corpus.cache / cached, method or "bm25", corpus, settings, encoder)
    path = stored.path
    with exclusive(path):
        old = _manifest(path) if not named and path.exists() else None
        if old and (old["corpus"] != corpus.digest or (old["method"] == "bm25" and old["format"] < FORMAT)):
            files.remove(path)
        if not path.exists() or not any(path.iterdir()):
            stored.build(corpus, progress)
    manifest = _manifest(path)
    _expect(path, "method", manifest["method"], method)
    _expect(path, "compression", manifest.get("compression"), settings.compression)
    if manifest["corpus"] != corpus.digest:
        raise UserError(
            f"The index {path} was built from other passages than {corpus.path} now holds; "
            "pass its own corpus, or name a new folder as --index."
        )
    stored.kind, stored.encoder_name = manifest["method"], settings.encoder or manifest.get("encoder", encoder)
    stored.version = manifest["format"]
    return stored


def _manifest(folder: Path) -> dict[str, Any]:
    complaint = f"{folder} holds other files than an index; name a new or empty folder as --index."
    return read_manifest(folder / MANIFEST, FORMAT, ("method", "corpus"), complaint)


def _expect(path: Path, setting: str, found: str | None, wanted: str | None) -> None:
    if wanted and found != wanted:
        raise UserError(f"The {setting} of the index {path} is {found}, not {wanted}; name another --index.")
