"""Preparing questions: reading them, splitting them, and gathering their paragraphs into a corpus."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from abbel_cli.retrieval.base import CORPUS_FILE, contents
from abbel_cli.tasks.answers import Terms, normalize, terms
from abbel_cli.tasks.prepared import MANIFEST, preparing
from abbel_cli.tasks.qa.formats import Question, questions_in, source_of
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import cache_for, exclusive
from abbel_cli.util.hashing import held_out
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import Located, open_bytes, read_hub, read_records

KIND = "qa"
SPLITS = ("train", "validation", "test")
HUB_DATASET = "RUC-NLPIR/FlashRAG_datasets"
HUB_TRAIN = ("nq", "hotpotqa")
HUB_TEST = {
    "nq": "test",
    "hotpotqa": "dev",
    "triviaqa": "test",
    "popqa": "test",
    "2wikimultihopqa": "dev",
    "musique": "dev",
    "bamboogle": "test",
}
_CACHE_VERSION = 2
TEST_SHARE, VALIDATION_SHARE = 0.2, 0.05


def prepare_qa(
    out: Path,
    sources: Sequence[Path],
    test_sources: Sequence[Path],
    progress: Progress,
    seed: int = 0,
    test_share: float | None = None,
    validation_share: float = VALIDATION_SHARE,
) -> dict[str, Any]:
    """Writes the three splits, and a corpus if there are paragraphs. With no files, the paper's data from the hub."""
    if (test_share or 0) + validation_share > 1:
        raise UserError("--test-share and --validation-share add up to more than 1; lower one.")
    if any(out.resolve() in (path.resolve(), path.resolve().parent) for path in [*sources, *test_sources]):
        raise UserError(f"{out} holds the files to convert; pass another folder as --out.")
    with preparing(out, KIND) as draft:
        questions = list(_local(sources, test_sources, progress) if sources or test_sources else _hub(progress))
        progress.begin("Splitting")
        splits = split(questions, seed, test_share, validation_share)
        for name, chosen in splits.items():
            draft.write_rows(f"{name}.jsonl", (question.row() for question in chosen))
        passages = dict.fromkeys(contents(p.title, p.text) for q in questions for p in q.paragraphs if p.text.strip())
        if passages:
            draft.write_rows(CORPUS_FILE, ({"id": str(row), "contents": text} for row, text in enumerate(passages)))
        kept = [question for chosen in splits.values() for question in chosen]
        draft.facts |= {
            "seed": seed,
            "questions": {name: dict(Counter(q.source for q in chosen)) for name, chosen in splits.items()},
            "repeats_dropped": len(questions) - len(kept),
            "passages": len(passages),
            "without_paragraphs": dict(Counter(q.source for q in kept if not q.paragraphs)),
        }
    return draft.facts


def prepared_copy(file: Path, progress: Progress) -> Path:
    """Returns a dataset's own file, prepared with the defaults in the cache. Equal files always get equal splits."""
    with open_bytes(file) as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]
    folder = cache_for(KIND, file) / f"{_CACHE_VERSION}-{digest[:16]}"
    with exclusive(folder):
        if not (folder / MANIFEST).exists() or b'"unfinished"' in (folder / MANIFEST).read_bytes():
            prepare_qa(folder, [file], [], progress)
    return folder


def split(
    questions: Sequence[Question], seed: int, test_share: float | None, validation_share: float
) -> dict[str, list[Question]]:
    """Splits the questions, whatever their order. Those that read alike stay together, whatever their source."""
    if test_share is None:
        test_share = 0.0 if any(question.held_for == "test" for question in questions) else TEST_SHARE
    keyed = [(terms(question.text.rstrip("!? ")), question) for question in questions]
    by_text = sorted(keyed, key=lambda pair: pair[1].text)
    order = held_out((normalize(question.text) for question in questions), len(questions), seed)
    ranks = {text: rank for rank, text in enumerate(order)}
    places = {key: (ranks[normalize(question.text)], question.text) for key, question in by_text}
    home = {key: name for name in SPLITS for key, question in keyed if question.held_for == name}
    keyed = [(key, question) for key, question in keyed if question.held_for == home.get(key)]
    free = defaultdict(set)
    for key, question in keyed:
        free[question.source].add(key)
    for source in sorted(free):
        keys = sorted(free[source] - home.keys(), key=places.__getitem__)
        tests = max(round(len(keys) * test_share), test_share > 0)
        held = tests + round(len(keys) * validation_share)
        home |= {key: SPLITS[(place < tests) + (place < held)] for place, key in enumerate(keys)}
    distinct: dict[tuple[str, Terms, frozenset[Terms]], Question] = {}
    for key, question in sorted(keyed, key=lambda pair: not pair[1].paragraphs):
        distinct.setdefault((question.source, key, frozenset(map(terms, question.aliases))), question)
    return {name: [q for (_, key, _), q in distinct.items() if home[key] == name] for name in SPLITS}


def _hub(progress: Progress) -> Iterator[Question]:
    for source, name in [*((source, "train") for source in HUB_TRAIN), *HUB_TEST.items()]:
        progress.begin(f"Fetching {source} {name}")
        yield from _read(read_hub(HUB_DATASET, name, source), f"{source} {name}", source, name != "train")


def _local(sources: Sequence[Path], test_sources: Sequence[Path], progress: Progress) -> Iterator[Question]:
    for path, all_test in [*((path, False) for path in sources), *((path, True) for path in test_sources)]:
        for file, for_test in _files_in(path) if path.is_dir() else [(path, False)]:
            if for_test or not (all_test and path.is_dir()):
                progress.begin(f"Reading {file}")
                yield from _read(read_records(file, ["question"]), str(file), source_of(file), for_test or all_test)


def _files_in(root: Path) -> list[tuple[Path, bool]]:
    """Finds train and test (or else dev) files, here or in a folder for each dataset, as in FlashRAG and MEM1."""
    if (root / MANIFEST).exists():
        raise UserError(f"{root} is already prepared; use it as --data.")
    found = []
    for folder in [root, *sorted(path for path in root.iterdir() if path.is_dir())]:
        train, test, dev = (sorted(folder.glob(f"{name}.*")) for name in ("train", "test", "dev"))
        if folder == root or folder.name in HUB_TRAIN or folder.name not in HUB_TEST:
            found += [(file, False) for file in train]
        found += [(file, True) for file in (dev if dev and HUB_TEST.get(folder.name) == "dev" else test or dev)]
    if not found:
        raise UserError(f"{root} has no files named train, dev or test; pass each file with its own --from.")
    return found


def _read(rows: Iterable[Located], label: str, source: str, for_test: bool) -> list[Question]:
    questions = [q for number, (where, row) in enumerate(rows) for q in questions_in(where, row, source, number)]
    if not questions:
        raise UserError(f"{label} holds no questions; pass a file with one in each row.")
    return [replace(question, held_for="test") for question in questions] if for_test else questions
