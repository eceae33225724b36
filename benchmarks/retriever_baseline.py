"""The servers that abbel's is compared with. Each handles a request alone, with no batching and no cache.

/threads/retrieve is Search-R1's design: a plain FastAPI function, which runs in a pool of threads.
/serial/retrieve does the same work on the event loop, so that threads do not compete for the cores.
"""

import json
from pathlib import Path
from typing import Any

import typer
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from abbel_cli.retrieval.base import IndexSettings
from abbel_cli.retrieval.indexes import find_or_build
from abbel_cli.retrieval.lucene import open_searcher
from abbel_cli.util.progress import Progress


class Query(BaseModel):
    queries: list[str]
    topk: int = 3
    return_scores: bool = True


def main(port: int, corpus: Path, index: Path, lucene: bool = False) -> None:
    if lucene:
        searcher = open_searcher(index)

        def search(query: str, topk: int) -> list[dict[str, Any]]:
            hits = searcher.search(query, topk)
            return [{"document": json.loads(searcher.doc(hit.docid).raw()), "score": hit.score} for hit in hits]
    else:
        ours = find_or_build(IndexSettings(corpus=corpus, index=index), Progress()).load(Progress())

        def search(query: str, topk: int) -> list[dict[str, Any]]:
            return [{"document": hit.passage, "score": hit.score} for hit in ours.search([query], topk)[0]]

    search("ready", 1)
    app = FastAPI()

    @app.post("/threads/retrieve")
    def in_a_thread(request: Query):  # noqa: ANN202
        return {"result": [search(query, request.topk) for query in request.queries]}

    @app.post("/serial/retrieve")
    async def on_the_loop(request: Query):  # noqa: ANN202
        return in_a_thread(request)

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


if __name__ == "__main__":
    typer.run(main)
