"""A run's checkpoints. Each appears whole, by one rename, so any `step_N` folder is complete."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from abbel_cli.util.files import atomic_write, discard, flush, remove, write_text

OPTIMIZER = "optimizer"
_INTERIM = "interim"
_BASE = "base_fingerprint"
_LAST_SAVED = "last_saved_step"


def recorded_base(checkpoint: Path) -> str | None:
    """Returns the fingerprint of the model that a checkpoint was trained from, if abbel wrote it."""
    return file.read_text() if (file := checkpoint / _BASE).exists() else None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step_{step}"

    def steps(self, interim: bool = False) -> list[int]:
        """Returns the saved steps. An interim checkpoint is one saved on an interruption, only to continue from."""
        found = (re.fullmatch(r"step_(0|[1-9]\d*)", path.name) for path in self.folder.glob("step_*"))
        return sorted(
            step for match in found if match for step in [int(match[1])] if interim or not self.is_interim(step)
        )

    def is_interim(self, step: int) -> bool:
        return (self.path(step) / _INTERIM).exists()

    @property
    def last_saved(self) -> int | None:
        """The latest step that was ever saved, whether or not it is still there. Format version 1 does not say."""
        return int(file.read_text()) if (file := self.folder.with_name(_LAST_SAVED)).exists() else None

    def note_saved(self, step: int) -> None:
        write_text(self.folder.with_name(_LAST_SAVED), str(step))

    def promote(self, step: int) -> None:
        (self.path(step) / _INTERIM).unlink(missing_ok=True)

    @property
    def latest(self) -> int:
        return max(self.steps(interim=True), default=0)

    @contextmanager
    def writing(self, step: int, base: str, interim: bool = False) -> Iterator[Path]:
        """Yields the folder to write a checkpoint to. `base` is the fingerprint of its starting model."""
        self.folder.mkdir(exist_ok=True)
        with atomic_write(self.path(step)) as draft:
            draft.mkdir()
            (draft / _BASE).write_text(base)
            if interim:
                (draft / _INTERIM).touch()
            yield draft
        flush(self.folder)  # Before an older one is pruned.
        self.note_saved(step)

    def prune(self, keep: int | None, all_optimizers: bool, spared: Collection[int | None]) -> None:
        """Keeps step 0, the latest, the `spared`, and the newest `keep`; by default only the latest can be resumed."""
        for abandoned in [*self.folder.glob(".*.partial"), *self.folder.glob("step_*/.*.partial")]:
            if abandoned.parent not in (self.path(step) for step in spared if step is not None):
                discard(abandoned)
        latest, regular = self.latest, [step for step in self.steps() if step]
        kept = {0, latest, *spared, *(regular[-keep:] if keep else regular)}
        for step in self.steps(interim=True):
            if step not in kept:
                remove(self.path(step))
            elif step != latest and not all_optimizers and (self.path(step) / OPTIMIZER).exists():
                remove(self.path(step) / OPTIMIZER)

    def mark_best(self, step: int) -> None:
        with atomic_write(self.folder.parent / "best") as link:
            link.symlink_to(self.path(step).relative_to(self.folder.parent))
