"""Fetching Wikipedia 2018 and a ready index of it. The files are large, so every step can be resumed."""

import hashlib
import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from abbel_cli.retrieval.base import CORPUS_FILE, in_units
from abbel_cli.tasks.prepared import resuming
from abbel_cli.util import files
from abbel_cli.util.errors import AbbelError, UserError, first_line
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import unpacked

KIND = "wiki18"
CORPUS_DATASET, ARCHIVE = "PeterJinGo/wiki-18-corpus", "wiki-18.jsonl.gz"
INDEXES = {
    "e5-flat": ("PeterJinGo/wiki-18-e5-index", "e5_Flat.index"),
    "e5-hnsw": ("PeterJinGo/wiki-18-e5-index-HNSW64", "e5_HNSW64.index"),
    "bm25": ("PeterJinGo/wiki-18-bm25-index", "bm25"),
}
UNPACKED_RATIO = 2.81
"""14,393,573,105 bytes come out of 5,123,307,260."""
_MIB = 2**20


@dataclass(frozen=True)
class Part:
    """A file of a hub dataset, or of a local folder."""

    origin: str | Path
    name: str
    size: int
    sha256: str | None = None

    def read_from(self, offset: int) -> Iterator[bytes]:
        if isinstance(self.origin, Path):
            yield from _blocks(self.origin / self.name, offset)
            return
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        url = hf_hub_url(self.origin, self.name, repo_type="dataset")
        headers = {**build_hf_headers(), "Range": f"bytes={offset}-", "Accept-Encoding": "identity"}
        try:
            with get_session().stream("GET", url, headers=headers, timeout=60, follow_redirects=True) as response:
                if response.status_code != 206 and (offset or response.status_code != 200):
                    raise OSError(f"HTTP {response.status_code}")
                yield from response.iter_bytes(_MIB)
        except Exception as error:  # The hub's HTTP library, and so its errors, differ between its versions.
            raise AbbelError(
                f"The download of {self.name} stopped ({first_line(error)}); repeat the command to continue it."
            ) from None


def prepare_wiki18(out: Path, index: str, source: Path | None, dry_run: bool, progress: Progress) -> dict[str, Any]:
    """Fetches and unpacks. `source` is a folder of files that were downloaded by hand, or the corpus archive."""
    corpus, archive = out / CORPUS_FILE, out / f".{ARCHIVE}"
    wanted: dict[Path, list[Part]] = {}
    needed = 0
    if not corpus.exists():
        if source:
            archive = source / ARCHIVE if source.is_dir() else source
            if not archive.is_file():
                raise UserError(f"There is no file {archive}; check the path after --from.")
        else:
            wanted[archive] = _listing(CORPUS_DATASET, ARCHIVE)
        needed += math.ceil(UNPACKED_RATIO * (archive.stat().st_size if source else wanted[archive][0].size))
    paths = {"corpus": str(corpus)}
    if index != "none":
        dataset, name = INDEXES[index]
        paths["index"], origin = (
            str(out / name),
            dataset if not source else source if source.is_dir() else source.parent,
        )
        if not (out / name).exists() and index == "bm25":
            wanted |= {_draft(out / name) / Path(part.name).name: [part] for part in _listing(origin, "bm25/*")}
        elif not (out / name).exists():
            wanted[out / name] = _listing(origin, "part_a?")
    wanted = {target: parts for target, parts in wanted.items() if not target.exists()}
    needed += sum(sum(part.size for part in parts) - _size(_draft(target)) for target, parts in wanted.items())
    free = shutil.disk_usage(next(folder for folder in [out.resolve(), *out.resolve().parents] if folder.exists())).free
    progress.note(f"This needs {in_units(needed)} of disk in {out}; {in_units(free)} is free.")
    if not dry_run:
        if needed > free:
            raise UserError(f"{out} has too little room; free {in_units(needed - free)}, or pass another --out.")
        with resuming(out, KIND):
            for target, parts in wanted.items():
                _join(parts, target, progress)
            if index == "bm25" and not (out / "bm25").exists():
                _draft(out / "bm25").rename(out / "bm25")
            if not corpus.exists():
                _unpack(archive, corpus, progress)
            (out / f".{ARCHIVE}").unlink(missing_ok=True)
    return {**paths, "bytes_needed": needed, "bytes_free": free}


def _listing(origin: str | Path, pattern: str) -> list[Part]:
    if isinstance(origin, Path):
        parts = [Part(origin, str(file.relative_to(origin)), _size(file)) for file in origin.glob(pattern)]
    else:
        from huggingface_hub import HfApi

        try:
            entries: list[Any] = list(HfApi().list_repo_tree(origin, recursive=True, repo_type="dataset"))
        except Exception as error:
            raise UserError(f"Cannot list {origin} ({first_line(error)}); pass a local copy with --from.") from None
        chosen = [entry for entry in entries if hasattr(entry, "size") and Path(entry.path).match(pattern)]
        parts = [Part(origin, entry.path, entry.size, entry.lfs and entry.lfs.sha256) for entry in chosen]
    if not parts:
        raise UserError(f"{origin} has no {pattern}; pass --index none for the corpus alone, or another --index.")
    parts.sort(key=lambda part: part.name)
    if pattern.startswith("part_"):
        expected = [f"part_a{chr(ord('a') + place)}" for place in range(max(len(parts), 2))]
        if missing := set(expected) - {part.name for part in parts}:
            raise UserError(f"{origin} lacks {min(missing)}; download every part of the index.")
    return parts


def _join(parts: Sequence[Part], target: Path, progress: Progress) -> None:
    """Fetches the parts straight into one file, end to end, so that they never need room of their own."""
    draft, start = _draft(target), 0
    draft.parent.mkdir(exist_ok=True)
    with draft.open("ab") as file:
        for part in parts:
            end, digest = start + part.size, hashlib.sha256()
            progress.begin(f"Fetching {part.name}, in MiB", math.ceil(part.size / _MIB))
            for block in _counted(_blocks(draft, start, end), progress):
                digest.update(block)
            if file.tell() < end:
                for block in _counted(part.read_from(file.tell() - start), progress):
                    digest.update(block)
                    file.write(block)
                file.flush()
            if file.tell() < end or part.sha256 not in (None, digest.hexdigest()):
                file.truncate(start)
                raise AbbelError(f"{part.name} arrived damaged; repeat the command to fetch it again.")
            start = end
        file.truncate(start)
    draft.rename(target)


def _unpack(archive: Path, corpus: Path, progress: Progress) -> None:
    with files.atomic_write(corpus) as draft, draft.open("wb") as file, unpacked(archive) as (content, size):
        progress.begin("Unpacking the corpus, in MiB", size and math.ceil(size / _MIB))
        file.writelines(_counted(iter(partial(content.read, _MIB), b""), progress))


def _blocks(path: Path, start: int, end: int | None = None) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        while block := file.read(_MIB if end is None else min(_MIB, end - file.tell())):
            yield block


def _counted(blocks: Iterable[bytes], progress: Progress) -> Iterator[bytes]:
    for block in blocks:
        yield block
        progress.advance()


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.unfinished")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
