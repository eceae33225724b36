"""BM25 on bm25s, with the parameters, stemmer and stop words that pyserini's Lucene searcher defaults to."""

import math
import re
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import bm25s
import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN

from abbel_cli.retrieval.base import Hit
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.util.progress import Progress

K1, B = 0.9, 0.4
CHUNK = 2**14
"""Passages counted at a time. A passage's place in its chunk fits in 16 bits."""
_WORD = re.compile(r"\w+")
_POSSESSIVE = re.compile(r"['’]s\b")
_ACCENTS = re.compile("[\u0300-\u036f]")
_STROKES = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "æ": "ae", "œ": "oe", "ı": "i"})
_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f]+)")
_STOP = -1


def words(text: str) -> list[str]:
    """Returns the words without their accents. Scripts that use no spaces give each character and each pair."""
    if text.isascii():
        return plain_words(text)
    found = plain_words(_ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold().translate(_STROKES))))
    return [piece for word in found for piece in (_pieces(word) if _UNSPACED.search(word) else (word,))]


def plain_words(text: str) -> list[str]:
    """Returns the runs of letters and digits, which are the words of an index of format version 1."""
    return _WORD.findall(_POSSESSIVE.sub("", unicodedata.normalize("NFC", text).lower()))


def _pieces(word: str) -> Iterator[str]:
    for place, run in enumerate(_UNSPACED.split(word)):
        yield from (*run, *map("".join, pairwise(run))) if place % 2 else filter(None, [run])


class Bm25Index:
    method = "bm25"

    def __init__(self, folder: Path, corpus: Corpus, version: int) -> None:
        self.corpus, self.size, self._words = corpus, len(corpus), plain_words if version == 1 else words
        self._model = bm25s.BM25.load(folder, mmap=True, show_progress=False)
        for name in ("data", "indices", "indptr"):  # Slicing a memmap costs more than scoring a rare word.
            self._model.scores[name] = np.asarray(self._model.scores[name])
        self._stemmer, self._stop_words = Stemmer.Stemmer("porter"), frozenset(STOPWORDS_EN)

    def search(self, queries: Sequence[str], topk: int) -> list[list[Hit]]:
        self.corpus.check_unchanged()
        return [self._search(query, topk) for query in queries]

    def _search(self, query: str, topk: int) -> list[Hit]:
        """Returns the best passages that share a word with the query. Of equal scores, the earlier passage wins."""
        stems = self._stemmer.stemWords([word for word in self._words(query) if word not in self._stop_words])
        if not (terms := self._model.get_tokens_ids(stems)):
            return []
        scores = self._model.get_scores_from_ids(terms)
        hits: list[Hit] = []
        # For a few hits, repeated argmax is several times faster than a partition.
        while len(hits) < topk and (score := float(scores[row := int(scores.argmax())])) > 0:
            hits.append(Hit(self.corpus[row], score))
            scores[row] = 0
        return hits


class _Terms(dict[str, int]):
    """Each word's term number. A word is stemmed once, when it is first seen."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(STOPWORDS_EN, _STOP))
        self.stems: dict[str, int] = {}
        self._stem = Stemmer.Stemmer("porter", 0).stemWord

    def __missing__(self, word: str) -> int:
        self[word] = term = self.stems.setdefault(self._stem(word), len(self.stems))
        return term


@dataclass
class _Counts:
    """A chunk's postings, by term and then by passage."""

    terms: np.ndarray
    postings_per_term: np.ndarray
    places: np.ndarray
    frequencies: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, passages: list[str], vocabulary: _Terms) -> "_Counts":
        numbers, sizes = array("i"), []
        for passage in passages:
            found = words(passage)
            numbers.extend(map(vocabulary.__getitem__, found))
            sizes.append(len(found))
        tokens = np.asarray(numbers, np.int64)
        kept = tokens != _STOP
        places = np.repeat(np.arange(len(passages)), sizes)[kept]
        pairs, frequencies = np.unique(tokens[kept] * CHUNK + places, return_counts=True)
        terms, per_term = np.unique(pairs // CHUNK, return_counts=True)
        return cls(
            terms.astype(np.int32),
            per_term.astype(np.int32),
            (pairs % CHUNK).astype(np.uint16),
            frequencies.astype(np.min_scalar_type(frequencies.max(initial=0))),
            np.bincount(places, minlength=len(passages)),
        )


def build(corpus: Corpus, folder: Path, progress: Progress) -> None:
    """Builds the matrix of `bm25s.BM25.index` a chunk at a time. That method holds every token in Python lists."""
    vocabulary, chunks = _Terms(), []
    progress.begin("Building the BM25 index", math.ceil(len(corpus) / CHUNK))
    for passages in corpus.chunks(CHUNK):
        chunks.append(_Counts.of(passages, vocabulary))
        progress.advance()
    passages_with = np.zeros(len(vocabulary.stems), np.int64)
    for chunk in chunks:
        passages_with[chunk.terms] += chunk.postings_per_term
    idf = np.log1p((len(corpus) - passages_with + 0.5) / (passages_with + 0.5))
    mean_length = sum(int(chunk.lengths.sum()) for chunk in chunks) / len(corpus)
    starts = np.concatenate([[0], passages_with.cumsum()])
    scores, rows, filled = np.empty(starts[-1], np.float32), np.empty(starts[-1], np.int32), starts[:-1].copy()
    for number, chunk in enumerate(chunks):
        counts, frequency = chunk.postings_per_term, chunk.frequencies
        slots = np.repeat(filled[chunk.terms] - (counts.cumsum() - counts), counts) + np.arange(len(frequency))
        damping = K1 * (1 - B + B * chunk.lengths[chunk.places] / mean_length)
        scores[slots] = np.repeat(idf[chunk.terms], counts) * frequency / (frequency + damping)
        rows[slots] = chunk.places.astype(np.int32) + number * CHUNK
        filled[chunk.terms] += counts
    model = bm25s.BM25(k1=K1, b=B, method="lucene")
    model.scores = {"data": scores, "indices": rows, "indptr": starts, "num_docs": len(corpus)}
    model.vocab_dict, model.nonoccurrence_array = vocabulary.stems, None
    model.save(folder, show_progress=False)
