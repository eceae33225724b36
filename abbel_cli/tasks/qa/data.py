"""A prepared folder's questions, and their grouping into tasks."""

import random
from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from abbel_cli import Progress, Split, Task, UserError, read_records
from abbel_cli.retrieval.base import CORPUS_FILE
from abbel_cli.tasks.prepared import MANIFEST, open_prepared
from abbel_cli.tasks.qa.prepare import KIND, SPLITS, prepared_copy

_COLUMNS = {"ids": "id", "questions": "question", "answers": "answers", "gold": "gold"}


class Questions:
    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, open_prepared(folder, KIND)
        self.files = [folder / f"{split}.jsonl" for split in SPLITS]
        self._rows: dict[str, dict[str, list[Task]]] = defaultdict(lambda: defaultdict(list))
        for split, file in zip(SPLITS, self.files):
            for where, row in read_records(file):
                if not all(name in row for name in ("data_source", *_COLUMNS.values())):
                    raise UserError(f"{where} is not a prepared question; run `abbel prepare-data qa` again.")
                self._rows[split][row["data_source"]].append(row)
                if split == "train" and row["gold"]:
                    self._rows["warm-start"][row["data_source"]].append(row)
        self.tasks = lru_cache(maxsize=16)(self._tasks)

    def task_count(self, split: Split, objectives: int) -> int:
        return sum(len(rows) // objectives for rows in self._rows[split].values())

    def _tasks(self, split: Split, objectives: int, seed: int) -> list[Task]:
        """Returns each source's questions, shuffled and cut into groups. The few left over wait for another shuffle."""
        rng, tasks = random.Random(seed), []
        for source, rows in sorted(self._rows[split].items()):
            shuffled = iter(rng.sample(rows, len(rows)))
            for group in zip(*[shuffled] * objectives):
                tasks.append(
                    {"source": source, **{name: [row[key] for row in group] for name, key in _COLUMNS.items()}}
                )
        rng.shuffle(tasks)
        return tasks

    def corpus(self, needed: bool) -> Path | None:
        """Returns the folder's own paragraphs, provided that they cover every source."""
        for source, count in sorted(self.manifest["without_paragraphs"].items()):
            if count == sum(counts.get(source, 0) for counts in self.manifest["questions"].values()):
                if needed:
                    raise UserError(
                        f"The {source} questions come without paragraphs to search; pass --retriever-url or --corpus."
                    )
                return None
        return self.folder / CORPUS_FILE


def load_questions(data: Path, progress: Progress) -> Questions:
    folder = data if data.is_dir() else prepared_copy(data, progress)
    open_prepared(folder, KIND)
    return _load(folder, *(file.stat().st_mtime_ns for file in [folder / MANIFEST, *folder.glob("*.jsonl")]))


@lru_cache(maxsize=2)
def _load(folder: Path, *versions: int) -> Questions:
    return Questions(folder)
