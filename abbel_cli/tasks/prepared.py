"""Prepared-data folders: some files, and a manifest that says what they are."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from abbel_cli.util import files
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.files import read_manifest

FORMAT = 1
MANIFEST = "manifest.json"


@dataclass
class PreparedFolder:
    """A prepared folder in the making. Files go in `folder`; `facts` join the manifest."""

    folder: Path
    facts: dict[str, Any] = field(default_factory=dict)

    def write_rows(self, name: str, rows: Iterable[Mapping[str, Any]]) -> int:
        """Writes a JSONL file, and returns its number of rows."""
        count = 0
        with (self.folder / name).open("w", encoding="utf-8") as file:
            for row in rows:
                file.write(json.dumps(row) + "\n")
                count += 1
        return count


@contextmanager
def preparing(out: Path, kind: str) -> Iterator[PreparedFolder]:
    """Writes a prepared folder, or replaces one of the same kind. A block that fails leaves `out` as it was."""
    with files.lock_folder(out, MANIFEST):
        previous = _manifest(out, kind).get("files", []) if (out / MANIFEST).exists() else []
        draft = PreparedFolder(out / ".draft.partial")
        files.discard(draft.folder)
        draft.folder.mkdir()
        try:
            yield draft
            names = sorted(path.name for path in draft.folder.iterdir())
            manifest = {**draft.facts, "kind": kind, "format": FORMAT, "files": names}
            both = sorted({*previous, *names})  # A command that is repeated after a kill must still know the old ones.
            files.write_text(out / MANIFEST, json.dumps({**manifest, "files": both, "unfinished": True}))
            for path in list(out.iterdir()):
                if path.name in previous and path.name not in names:
                    files.remove(path)
            for name in names:
                with files.atomic_write(out / name) as target:
                    (draft.folder / name).rename(target)
            files.write_text(out / MANIFEST, json.dumps(manifest, indent=2) + "\n")
        finally:
            files.discard(draft.folder)


@contextmanager
def resuming(out: Path, kind: str) -> Iterator[PreparedFolder]:
    """Does what `preparing` does for files too large to make twice: written in place, they outlive a failure."""
    with files.lock_folder(out, MANIFEST):
        if (out / MANIFEST).exists():
            _manifest(out, kind)
        manifest = {"kind": kind, "format": FORMAT, "files": []}
        files.write_text(out / MANIFEST, json.dumps({**manifest, "unfinished": True}))
        yield (draft := PreparedFolder(out))
        names = sorted(path.name for path in out.iterdir() if not path.name.startswith(".") and path.name != MANIFEST)
        files.write_text(out / MANIFEST, json.dumps({**draft.facts, **manifest, "files": names}, indent=2) + "\n")


def open_prepared(folder: Path, kind: str) -> dict[str, Any]:
    """Returns the manifest of a finished folder of this kind: its facts, `kind`, `format` and `files`."""
    manifest = _manifest(folder, kind)
    if manifest.get("unfinished") or not all((folder / name).exists() for name in manifest["files"]):
        raise UserError(f"{folder} is missing some of its files; run `abbel prepare-data {kind}` again.")
    return manifest


def _manifest(folder: Path, kind: str) -> dict[str, Any]:
    complaint = f"{folder} is not a prepared folder; make one with `abbel prepare-data {kind}`."
    manifest = read_manifest(folder / MANIFEST, FORMAT, ("kind",), complaint)
    if manifest["kind"] != kind:
        raise UserError(f"{folder} holds {manifest['kind']} data, not {kind} data; pass another folder.")
    return manifest


def fetch(dataset: str, name: str, folder: Path | None = None) -> Path:
    """Downloads one file of a Hugging Face dataset, to the hub's cache or to `folder`. A finished one is reused."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(dataset, name, repo_type="dataset", local_dir=folder))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot download {name} from {dataset} ({first_line(error)}); pass a local copy with --from."
        ) from None
