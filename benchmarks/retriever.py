"""Queries per second of abbel's retriever and of servers that handle each request alone, in one run.

Every client sends one query at a time, and no query is repeated within a measurement. The last line printed is JSON.
"""

import asyncio
import json
import random
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer

from abbel_cli.retrieval.base import IndexSettings
from abbel_cli.retrieval.client import RetrieverClient
from abbel_cli.retrieval.indexes import find_or_build
from abbel_cli.tasks.qa.prepare import SPLITS
from abbel_cli.util.errors import UserError
from abbel_cli.util.progress import Progress
from abbel_cli.util.readers import read_records

ROOT = Path(__file__).parents[1]
CLIENTS = 64


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(*command: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=sys.stderr) as process:
        try:
            yield process
        finally:
            process.terminate()


async def first_answer(url: str, server: subprocess.Popen) -> None:
    async with RetrieverClient(url) as client:
        while server.poll() is None:
            try:
                await client.search_once("ready", 3)
                return
            except UserError:
                await asyncio.sleep(0.1)
    raise RuntimeError(f"the server for {url} stopped")


async def ask(url: str, queries: list[str], clients: int = CLIENTS) -> tuple[float, dict[str, str]]:
    """Queries per second, and each query's best passage."""
    waiting, best = iter(queries), {}

    async def one_client(client: RetrieverClient) -> None:
        for query in waiting:
            best[query] = "".join(hit.passage["id"] for hit in (await client.search_once(query, 3))[:1])

    async with RetrieverClient(url) as client:
        start = time.perf_counter()
        await asyncio.gather(*(one_client(client) for _ in range(clients)))
        return len(queries) / (time.perf_counter() - start), best


def measure(command: list[object], urls: dict[str, str], queries: list[str]) -> dict[str, tuple[float, dict[str, str]]]:
    """A third of the queries warm the server up."""
    results, cut = {}, len(queries) // 3
    with running(*command) as server:
        for name, url in urls.items():
            asyncio.run(first_answer(url, server))
            asyncio.run(ask(url, queries[:cut]))
            results[name] = asyncio.run(ask(url, queries[cut:]))
            print(f"{name}: {results[name][0]:,.0f} queries/s", file=sys.stderr, flush=True)
    return results


def ours(corpus: Path, index: Path, queries: list[str]) -> tuple[float, dict[str, str]]:
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "abbel_cli",
        "serve-retriever",
        "--corpus",
        corpus,
        "--index",
        index,
        "--port",
        port,
    ]
    return measure(command, {"abbel": f"http://127.0.0.1:{port}"}, queries)["abbel"]


def against(abbel: tuple[float, dict[str, str]], queries: list[str], python: object, *args: object) -> dict[str, float]:
    port, (speed, best) = free_port(), abbel
    urls = {design: f"http://127.0.0.1:{port}/{design}" for design in ("threads", "serial")}
    theirs = measure([python, "-m", "benchmarks.retriever_baseline", port, *args], urls, queries)
    figures = {"queries": len(best), "abbel_qps": speed}
    for design, (their_speed, _) in theirs.items():
        figures |= {f"{design}_qps": their_speed, f"{design}_ratio": speed / their_speed}
    return figures | {"same_best_passage": sum(best[q] == theirs["serial"][1][q] for q in best) / len(best)}


def distinct_queries(data: Path, count: int) -> list[str]:
    """The folder's questions, and if they are too few, runs of nine words from its passages."""
    rng = random.Random(0)
    queries = dict.fromkeys(row["question"] for split in SPLITS for _, row in read_records(data / f"{split}.jsonl"))
    passages = [row["contents"].split() for _, row in read_records(data / "corpus.jsonl")]
    for words in rng.choices(passages, k=10 * count):
        if len(queries) < count:
            queries[" ".join(words[rng.randrange(max(len(words) - 8, 1)) :][:9])] = None
    return rng.sample(list(queries), count)


def main(
    data: Annotated[Path, typer.Option(help="A folder from `abbel prepare-data qa`, with a corpus.")],
    dense_index: Annotated[Path | None, typer.Option(help="A dense index of that corpus.")] = None,
    pyserini_python: Annotated[Path | None, typer.Option(help="A Python that has pyserini and abbel.")] = None,
    dense_queries: int = 1152,
    bm25_queries: int = 7680,
) -> None:
    data = data.resolve()
    corpus, queries = data / "corpus.jsonl", distinct_queries(data, bm25_queries)
    bm25 = find_or_build(IndexSettings(corpus=corpus), Progress())
    result: dict[str, Any] = {"clients": CLIENTS, "passages": len(bm25.corpus or ())}
    abbel = ours(corpus, bm25.path, queries)
    result["bm25"] = against(abbel, queries, sys.executable, corpus, bm25.path)
    if pyserini_python:
        python = pyserini_python.absolute()
        with TemporaryDirectory() as scratch:
            (collection := Path(scratch, "collection")).mkdir()
            (collection / corpus.name).write_bytes(corpus.read_bytes())
            flags = [
                "--collection",
                "JsonCollection",
                "--input",
                collection,
                "--index",
                lucene := Path(scratch, "index"),
            ]
            flags += ["--generator", "DefaultLuceneDocumentGenerator", "--threads", "1", "--storeRaw"]
            subprocess.run([python, "-m", "pyserini.index.lucene", *flags], check=True, capture_output=True)
            result["pyserini"] = against(abbel, queries, python, corpus, lucene, "--lucene")
    if dense_index:
        index, queries = dense_index.resolve(), distinct_queries(data, dense_queries)
        result["dense"] = against(ours(corpus, index, queries), queries, sys.executable, corpus, index)
    print(json.dumps(result))


if __name__ == "__main__":
    typer.run(main)
