"""Dense search on FAISS: on the GPUs with faiss-gpu, otherwise on the CPU."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faiss
import numpy as np
import psutil
import torch

from abbel_cli.retrieval.base import MAX_TOPK, Hit, in_units
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.retrieval.encoder import Encoder
from abbel_cli.util.errors import UserError, first_line
from abbel_cli.util.progress import Progress

VECTORS = "vectors.faiss"
MIN_TO_COMPRESS = 1000
_SIGNATURE = "encoder.npy"
_SIGNED_TEXT = "An index records its encoder as the vector of this sentence."
_SPOT_CHECKS = 16
_OLDEST_CARD, _NEWEST_CARD = (7, 0), (8, 9)
"""The compute capabilities that faiss-gpu-cu12 1.14 is built for."""


class DenseIndex:
    method = "dense"

    def __init__(self, path: Path, corpus: Corpus, encoder: Encoder, nprobe: int) -> None:
        """Opens a folder that `build` wrote, or any FAISS file whose row i is passage i."""
        self.corpus, self.encoder, self.size = corpus, encoder, len(corpus)
        self._index = index = _read(path / VECTORS if path.is_dir() else path)
        if index.ntotal != len(corpus):
            raise UserError(
                f"{path} has {index.ntotal:,} vectors but {corpus.path} has {len(corpus):,} passages; "
                "pass the corpus that it was built from."
            )
        if clustered := faiss.try_extract_index_ivf(index):
            clustered.nprobe = nprobe
        if isinstance(index, faiss.IndexHNSW):
            index.hnsw.efSearch = max(index.hnsw.efSearch, MAX_TOPK)
        if index.d != encoder.dimension or (path.is_dir() and not _signed_by(encoder, path)):
            raise UserError(f"{path} was not built with {encoder.name}; pass its own encoder as --encoder.")
        if not path.is_dir() and not self._passes_spot_check():
            raise UserError(
                f"The vectors in {path} are not those that {encoder.name} gives {corpus.path}; "
                "pass the corpus and the --encoder that it was built from."
            )
        self._is_distance = index.metric_type == faiss.METRIC_L2
        if _gpus_can_search() and isinstance(index, faiss.IndexFlat | faiss.IndexIVF):
            self._index = _on_gpus(index)

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        self.corpus.check_unchanged()
        scores, rows = self._index.search(self.encoder.encode(queries, "query"), min(topk, self.size))
        cosines = 1 - scores / 2 if self._is_distance else scores
        return [
            [Hit(self.corpus[row], score) for row, score in zip(*found) if row >= 0]
            for found in zip(rows.tolist(), cosines.tolist())
        ]

    def _passes_spot_check(self) -> bool:
        """Encodes some passages again and compares, since a bare FAISS file does not say what it was built from."""
        rows = np.unique(np.linspace(0, self.size - 1, _SPOT_CHECKS).astype(np.int64))
        vectors = self.encoder.encode([self.corpus[row]["contents"] for row in rows], "passage")
        if isinstance(self._index, faiss.IndexFlat | faiss.IndexHNSWFlat):
            return bool((self._index.reconstruct_batch(rows) * vectors).sum(1).min() > 0.98)
        _, found = self._index.search(vectors, 10)
        return bool((found == rows[:, None]).any(1).mean() >= 0.75)


def _read(file: Path) -> Any:
    memory = psutil.virtual_memory().total
    if (size := file.stat().st_size) > memory and not _gpus_can_search():
        raise UserError(
            f"{file} needs {in_units(size)} of memory and this machine has {in_units(memory)}; "
            "use BM25, or build an index with --compression."
        )
    try:
        return faiss.read_index(str(file), faiss.IO_FLAG_MMAP_IFC)
    except (RuntimeError, MemoryError):
        raise UserError(f"{file} is not a whole FAISS index; join all of its parts, or build it again.") from None


def _gpus_can_search() -> bool:
    """Returns whether FAISS has code for every card. On any other, its first search would abort the process."""
    cards = [torch.cuda.get_device_capability(card) for card in range(torch.cuda.device_count())]
    return bool(faiss.get_num_gpus() and cards) and all(_OLDEST_CARD <= card <= _NEWEST_CARD for card in cards)


def _on_gpus(index: Any) -> Any:
    options = faiss.GpuMultipleClonerOptions()
    options.shard = options.useFloat16 = True
    try:
        return faiss.index_cpu_to_all_gpus(index, options)
    except RuntimeError as error:
        raise UserError(
            f"The index cannot move to the GPUs ({first_line(error)}); free them, or use faiss-cpu."
        ) from None


def _signed_by(encoder: Encoder, folder: Path) -> bool:
    """Returns whether the encoder built the index. The same weights agree to four digits in any precision."""
    return bool(np.load(folder / _SIGNATURE) @ encoder.encode([_SIGNED_TEXT], "passage")[0] > 0.998)


def build(corpus: Corpus, folder: Path, encoder: Encoder, compression: str, progress: Progress) -> None:
    size, dimension, chunk = len(corpus), encoder.dimension, 4096 if encoder.model.device.type == "cuda" else 256
    if compression != "flat" and size < MIN_TO_COMPRESS:
        raise UserError(f"--compression needs {MIN_TO_COMPRESS:,} passages to learn from, not {size:,}; drop it.")
    clusters = math.isqrt(size) // 2
    layout = {"flat": "Flat", "sq8": f"IVF{clusters},SQ8", "pq": f"IVF{clusters},PQ{dimension // 8}np"}[compression]
    index = faiss.index_factory(dimension, layout, faiss.METRIC_INNER_PRODUCT)
    # A compressed index learns its codes from passages all through the corpus. They are not encoded twice.
    wanted = 0 if index.is_trained else min(size, max(64 * clusters, 10_000))
    sample = np.linspace(0, size - 1, wanted).round().astype(int).tolist()
    progress.begin("Encoding the passages", math.ceil(wanted / chunk) + math.ceil(size / chunk))
    known: dict[int, np.ndarray] = {}

    def encode(rows: Sequence[int]) -> None:
        corpus.check_unchanged()
        if new := [row for row in rows if row not in known]:
            known.update(zip(new, encoder.encode([corpus[row]["contents"] for row in new], "passage")))
        progress.advance()

    for start in range(0, wanted, chunk):
        encode(sample[start : start + chunk])
    if known:
        index.train(np.stack(list(known.values())))
    for start in range(0, size, chunk):
        encode(rows := range(start, min(start + chunk, size)))
        index.add(np.stack([known.pop(row) for row in rows]))
    faiss.write_index(index, str(folder / VECTORS))
    np.save(folder / _SIGNATURE, encoder.encode([_SIGNED_TEXT], "passage")[0])
