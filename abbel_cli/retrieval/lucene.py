"""An existing Lucene index, searched through pyserini."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

from abbel_cli.retrieval.base import Hit, Passage
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.util.errors import UserError, first_line, require


class LuceneIndex:
    method = "bm25"

    def __init__(self, folder: Path, corpus: Corpus | None) -> None:
        """Opens the index. One that stores no text needs its corpus, with row numbers as ids."""
        self._searcher, self._corpus = open_searcher(folder), corpus
        self.size = int(self._searcher.num_docs)
        first = self._searcher.doc(0)
        self._stores_text = first.raw() is not None
        if corpus is None:
            if not self._stores_text:
                raise UserError(f"{folder} stores no text; pass the passages that it was built from as --corpus.")
        elif self.size != len(corpus):
            raise UserError(
                f"{folder} has {self.size:,} passages but {corpus.path} has {len(corpus):,}; "
                "pass the corpus that it was built from."
            )
        elif not all(self._holds(corpus, row) for row in {0, self.size // 2, self.size - 1}):
            raise UserError(
                f"{folder} does not hold the passages of {corpus.path}; pass the corpus that it was built from, "
                "whose ids must be its row numbers if the index stores no text."
            )

    def _holds(self, corpus: Corpus, row: int) -> bool:
        passage = corpus[row]
        if self._stores_text:
            stored = self._searcher.doc(passage["id"])
            return stored is not None and json.loads(stored.raw()).get("contents") == passage["contents"]
        found = self._searcher.search(passage["contents"][:1000], 100)
        return passage["id"] == str(row) and (not found or passage["id"] in [hit.docid for hit in found])

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        if self._corpus:
            self._corpus.check_unchanged()
        names = [str(place) for place in range(len(queries))]
        found = self._searcher.batch_search(list(queries), names, topk, min(len(names), os.cpu_count() or 1))
        return [[Hit(self._passage(hit), float(hit.score)) for hit in found[name]] for name in names]

    def _passage(self, hit: Any) -> Passage:
        if self._corpus and not self._stores_text:
            return self._corpus[int(hit.docid)]
        return {"id": hit.docid, "contents": json.loads(hit.lucene_document.get("raw"))["contents"]}


def open_searcher(folder: Path) -> Any:
    require("pyserini", "pyserini")
    try:
        # Importing pyserini makes an OpenAI client, which demands a key. Nothing here calls it.
        with patch.dict(os.environ, OPENAI_API_KEY="unused"):
            from pyserini.search.lucene import LuceneSearcher
    except Exception as error:
        raise UserError(
            f"pyserini did not start ({first_line(error)}); it needs Java 21, with JAVA_HOME pointing to it."
        ) from None
    try:
        return LuceneSearcher(str(folder))
    except Exception as error:
        raise UserError(f"{folder} is not a whole Lucene index ({first_line(error)}); fetch it again.") from None
