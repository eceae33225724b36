"""How often a question, used as the query, finds its gold passages in the top 3. The last line printed is JSON."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from abbel_cli.retrieval.base import Index, IndexSettings, contents
from abbel_cli.retrieval.indexes import find_or_build
from abbel_cli.tasks.qa.formats import questions_in, source_of
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import read_records


def recall(index: Index, file: Path) -> dict[str, float]:
    """A gold passage is matched by its whole text, since titles are not unique."""
    questions = [q for where, row in read_records(file) for q in questions_in(where, row, "", 0)]
    golds = [{contents(p.title, p.text) for p in question.paragraphs if p.gold} for question in questions]
    found = [{hit.passage["contents"] for hit in hits} for hits in index.search([q.text for q in questions], 3)]
    return {
        "questions": len(questions),
        "any_gold": fmean(bool(gold & top) for gold, top in zip(golds, found)),
        "all_gold": fmean(gold <= top for gold, top in zip(golds, found)),
    }


def main(
    files: Annotated[list[Path], typer.Argument(help="Questions with gold paragraphs, in their dataset's format.")],
    corpus: Annotated[Path, typer.Option()],
    index: Path | None = None,
) -> None:
    loaded = find_or_build(IndexSettings(corpus=corpus, index=index), Progress()).load(Progress())
    by_source = {source_of(file): recall(loaded, file) for file in files}
    print(json.dumps({"method": loaded.method, "passages": loaded.size, **by_source}))


if __name__ == "__main__":
    typer.run(main)
