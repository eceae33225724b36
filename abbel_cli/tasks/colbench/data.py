"""ColBench's back-end tasks: reading them, and keeping training, validation and test apart."""

import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from abbel_cli.core.records import Task
from abbel_cli.tasks.prepared import MANIFEST, fetch, open_prepared
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import held_out
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import read_records

KIND = "colbench"
DATASET = "facebook/collaborative_agent_bench"
SPLITS = ("train", "validation", "test")
HUB_TEST_TASKS = 1024
MOST_VALIDATION_TASKS = 256
_HUB_FOLDER = "backend_tasks"
_FILES = ("train.jsonl", "test.jsonl")


@dataclass(frozen=True)
class Data:
    splits: dict[str, list[Task]]
    files: Sequence[Path]


def load(source: Path | None, progress: Progress, test_source: Path | None = None) -> Data:
    """Loads the hub's tasks, a prepared folder, a copy of the hub's folder, or a file; tests from `test_source`."""
    if source is None:
        files = [fetch(DATASET, f"{_HUB_FOLDER}/{name}") for name in _FILES]
        # The user cannot correct the hub's rows, so a faulty one is named and passed over.
        train, test = (read_tasks(file, lambda fault: progress.note(f"Left out: {fault}")) for file in files)
        test = test[:HUB_TEST_TASKS]
    elif (source / MANIFEST).exists():
        open_prepared(source, KIND)
        files = [source / f"{split}.jsonl" for split in SPLITS]
        splits = {split: [row for _, row in _checked(file)] for split, file in zip(SPLITS, files)}
        if test_source is None:
            return Data(splits, files)
        train, test = splits["train"] + splits["validation"], []
    elif source.is_dir():
        folder = source / _HUB_FOLDER if (source / _HUB_FOLDER).is_dir() else source
        files = [folder / name for name in _FILES]
        if not all(file.exists() for file in files):
            raise UserError(f"{source} is not a prepared folder and lacks {' or '.join(_FILES)}; name a file of tasks.")
        train, test = map(read_tasks, files)
    else:
        files, train = [source], read_tasks(source)
        test = _share(train, "test", len(train))
    if test_source:
        files, test = [*files, test_source], read_tasks(test_source)
    train = without(train, test)
    validation = _share(train, "validation", MOST_VALIDATION_TASKS)
    return Data({"train": without(train, validation), "validation": validation, "test": test}, files)


def without(tasks: Iterable[Task], others: Iterable[Task]) -> list[Task]:
    taken = {task["problem_description"] for task in others}
    return [task for task in tasks if task["problem_description"] not in taken]


def _share(tasks: list[Task], split: str, most: int) -> list[Task]:
    """Returns a tenth of the tasks, chosen by their text, so that the order of the rows does not matter."""
    texts = {task["problem_description"] for task in tasks}
    chosen = set(held_out(texts, min(max(len(texts) // 10, 1), most, len(texts) - 1), split))
    return [task for task in tasks if task["problem_description"] in chosen]


def read_tasks(path: Path, on_fault: Callable[[UserError], None] | None = None) -> list[Task]:
    """Reads a file of tasks. Each gains `row`, its place in the file from 1, since the dataset has no ids."""
    tasks = [{**task, "row": number} for number, task in _checked(path, on_fault)]
    if not tasks:
        raise UserError(f"{path} holds no tasks; give a file with one ColBench record on each line.")
    return tasks


def _checked(path: Path, on_fault: Callable[[UserError], None] | None = None) -> Iterable[tuple[int, Task]]:
    for number, (where, row) in enumerate(read_records(path, ["ground_truth"]), 1):
        try:
            yield number, _task(where, row)
        except UserError as fault:
            if on_fault is None:
                raise
            on_fault(fault)


def _task(where: str, row: dict[str, Any]) -> Task:
    task = {"row": row.get("row")}
    for name in ("problem_description", "ground_truth"):
        text = row.get(name)
        if not (isinstance(text, str) and text.strip()):
            raise UserError(
                f"{where} has no text in {name}; a task needs problem_description, ground_truth and test_cases."
            )
        task[name] = text.strip() if name == "problem_description" else text
    return {**task, "test_cases": _tests(where, row.get("test_cases"))}


def _tests(where: str, tests: Any) -> dict[str, str]:
    if isinstance(tests, str):  # A table's cell.
        with suppress(ValueError):
            tests = json.loads(tests)
    if isinstance(tests, list):
        tests = {f"test{number}": test for number, test in enumerate(tests, 1)}
    # Arrow gives every row the test names of all the others, as nulls.
    tests = {name: test for name, test in tests.items() if test is not None} if isinstance(tests, dict) else {}
    if not tests or not all(isinstance(test, str) and test.strip() for test in tests.values()):
        raise UserError(
            f'{where} has no usable test_cases; give Python expressions by name, as in {{"test1": "add(1, 2)"}}.'
        )
    return tests
