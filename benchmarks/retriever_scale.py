"""How building and starting an index grow with the corpus. The last line printed is JSON.

Passages are random words with Zipf's frequencies. The dense index holds random vectors: its figures cover all but the
encoding of passages, whose cost for each passage does not depend on how many there are.
"""

import asyncio
import json
import os
import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

from abbel_cli.retrieval.base import IndexSettings
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.retrieval.indexes import StoredIndex, find_or_build
from abbel_cli.util.progress import Progress
from benchmarks.retriever import ask, first_answer, free_port, running

VOCABULARY = 500_000
COMMONEST = 10
"""The rank of the commonest word, since those above it would be stop words."""
LETTERS = 5


def random_texts(count: int, words: int, rng: np.random.Generator) -> list[str]:
    spellings = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (VOCABULARY, LETTERS + 1), np.uint8)
    spellings[:, -1] = ord(" ")
    ranks = (COMMONEST * (VOCABULARY / COMMONEST) ** rng.random((count, words))).astype(np.int32)
    return [line.tobytes().decode() for line in spellings.view(f"S{LETTERS + 1}")[ranks, 0]]


def write_corpus(path: Path, size: int, words: int) -> None:
    rng = np.random.default_rng(1)
    with path.open("w") as file:
        for start in range(0, size, 20_000):
            for row, text in enumerate(random_texts(min(20_000, size - start), words, rng), start):
                file.write(f'{{"id": "{row}", "contents": "\\"{text[:LETTERS]}\\"\\n{text[LETTERS + 1 :]}"}}\n')


def build(corpus: Path, index: Path, encoder: str | None) -> dict[str, float]:
    """The time includes imports, loading the encoder, and for BM25 the first check of the corpus."""
    start = time.perf_counter()
    if encoder:
        stored = StoredIndex(index, "dense", None, IndexSettings(), encoder)
        real, rng = stored.encoder.encode, np.random.default_rng(0)

        def encode(texts: Sequence[str], kind: Any) -> np.ndarray:
            is_passage = texts[0].startswith('"')
            return rng.random((len(texts), stored.encoder.dimension), np.float32) if is_passage else real(texts, kind)

        stored.encoder.encode = encode
        stored.build(Corpus(corpus, Progress()), Progress())
    else:
        find_or_build(IndexSettings(corpus=corpus, index=index), Progress())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"build_s": time.perf_counter() - start, "build_peak_mb": peak / 1e6}


def measure(corpus: Path, index: Path, encoder: str | None) -> dict[str, float]:
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        figures = fresh.submit(build, corpus, index, encoder).result()
    figures["index_mb"] = sum(file.stat().st_size for file in index.iterdir()) / 1e6
    for file in [corpus, *index.iterdir()]:  # As after a restart, none of it is in the page cache.
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    port, start = free_port(), time.perf_counter()
    url, flags = f"http://127.0.0.1:{port}", ["--corpus", corpus, "--index", index, "--port", port]
    with running(sys.executable, "-m", "abbel_cli", "serve-retriever", *flags) as server:
        asyncio.run(first_answer(url, server))
        figures["first_answer_s"] = time.perf_counter() - start
        figures["qps"] = asyncio.run(ask(url, random_texts(128 if encoder else 1024, 6, np.random.default_rng(2))))[0]
    return figures


def main(
    sizes: Annotated[str, typer.Option(help="Passages in each corpus.")] = "100000,1000000",
    words: Annotated[int, typer.Option(help="Words in a passage; wiki-18 has 100.")] = 50,
    encoder: Annotated[str, typer.Option(help="The dense index's encoder, or none.")] = "intfloat/e5-small-v2",
) -> None:
    if encoder != "none":
        from huggingface_hub.constants import HF_HOME

        os.environ["HF_HOME"] = HF_HOME  # Downloaded models stay where they are when the cache moves below.
    rows: dict[str, list[dict[str, float]]] = {"bm25": [], **({} if encoder == "none" else {"dense": []})}
    for size in map(int, sizes.split(",")):
        with TemporaryDirectory() as scratch:
            os.environ["XDG_CACHE_HOME"] = scratch
            write_corpus(corpus := Path(scratch, "corpus.jsonl"), size, words)
            for method, found in rows.items():
                figures = measure(corpus, Path(scratch, method), encoder if method == "dense" else None)
                found.append({"passages": size, **figures})
                print(method, json.dumps(found[-1]), file=sys.stderr, flush=True)
    growth = {method: {name: found[-1][name] / found[0][name] for name in found[0]} for method, found in rows.items()}
    print(json.dumps({"words": words, **rows, "growth": growth}))


if __name__ == "__main__":
    typer.run(main)
