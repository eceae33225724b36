import gzip
import importlib.util
import io
import json
import random
import subprocess
import sys
import tarfile

import bm25s
import numpy as np
import pytest
import Stemmer
from bm25s.stopwords import STOPWORDS_EN

from abbel_cli.retrieval import bm25
from abbel_cli.retrieval.base import IndexSettings
from abbel_cli.retrieval.corpus import Corpus
from abbel_cli.retrieval.indexes import find_or_build
from abbel_cli.tasks.qa.prepare import prepare_qa
from abbel_cli.util.errors import ServiceError, UserError
from abbel_cli.util.progress import Progress
from benchmarks.retriever_recall import recall
from tests.support.qa import SAMPLES, needs_samples, own_cache, passage, write_corpus, write_rows  # noqa: F401


class Log(Progress):
    def __init__(self):
        self.said = []

    def note(self, text):
        self.said.append(text)

    def begin(self, phase, total=None, done=0):
        self.said.append(phase)


def load(progress=None, **settings):
    return find_or_build(IndexSettings(**settings), progress or Progress()).load(progress or Progress())


def ids(index, query, topk=3):
    return [hit.passage["id"] for hit in index.search([query], topk)[0]]


def random_corpus(path, size, seed=0):
    rng = random.Random(seed)
    words = [*(f"w{n}" for n in range(300)), "running", "runs", "the", "of"]
    texts = [" ".join(rng.choices(words, k=rng.randrange(4, 20))) for _ in range(size)]
    return write_rows(path, [{"contents": text} for text in texts]), texts


def test_the_chunked_build_scores_as_stock_bm25s_does(tmp_path, monkeypatch):
    monkeypatch.setattr(bm25, "CHUNK", 64)
    _, texts = random_corpus(tmp_path / "c.jsonl", 300)
    texts += ["", "the of", "w1 " * 300]
    index = load(corpus=write_rows(tmp_path / "c.jsonl", [{"contents": text} for text in texts]))
    stem = Stemmer.Stemmer("porter").stemWords
    tokens = [stem([word for word in text.split() if word not in STOPWORDS_EN]) for text in texts]
    stock = bm25s.BM25(k1=0.9, b=0.4, method="lucene")
    stock.index(tokens, show_progress=False)
    for text, query in zip(texts[:40], tokens):
        wanted, hits = stock.get_scores(query), index.search([text], 10)[0]
        assert [hit.score for hit in hits] == pytest.approx(sorted(wanted, reverse=True)[:10], rel=1e-5)
        assert [hit.score for hit in hits] == pytest.approx([wanted[int(hit.passage["id"])] for hit in hits], rel=1e-5)


def test_bm25_returns_only_matches_and_no_passage_twice(tmp_path):
    index = load(corpus=write_corpus(tmp_path / "c.jsonl", 4))
    assert ids(index, "LAND2's") == ["2"]
    assert ids(index, "capitals", 100) == ["0", "1", "2", "3"]
    assert index.search(["", "the", "zebra"], 3) == [[], [], []]


@needs_samples
def test_bm25_finds_the_gold_passage_of_83_percent_of_nq(tmp_path):
    files = [SAMPLES / "nq-open-oracle.jsonl.gz", SAMPLES / "hotpot_dev_distractor_500.json"]
    prepare_qa(tmp_path / "qa", files, [], Progress())
    index = load(corpus=tmp_path / "qa")
    assert index.size > 7500 and recall(index, files[0])["any_gold"] >= 0.83


def test_every_form_of_a_corpus_gives_the_same_passages(tmp_path):
    plain = write_corpus(tmp_path / "plain.jsonl", 3).read_bytes()
    with tarfile.open(tmp_path / "tar.jsonl.gz", "w:gz") as archive:
        member = tarfile.TarInfo("data00/jiajie/wiki_dump.jsonl")
        member.size = len(plain)
        archive.addfile(member, io.BytesIO(plain))
    forms = {
        "zipped.jsonl.gz": gzip.compress(plain),
        "windows.jsonl": b"\xef\xbb\xbf" + plain.replace(b"\n", b"\r\n\r\n").rstrip(),
        "array.json": json.dumps([passage(n) for n in range(3)], indent=2).encode(),
        "table.csv": "".join(
            ["Title;Text\n", *(f"Land{n};The capital of Land{n} is Town{n}.\n" for n in range(3))]
        ).encode(),
    }
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
    for name in ["plain.jsonl", "tar.jsonl.gz", *forms]:
        corpus = Corpus(tmp_path / name, Progress())
        assert [corpus[row] for row in range(len(corpus))] == [passage(n) for n in range(3)], name


@pytest.mark.parametrize(
    ("line", "cause"),
    [(b'{"id": 3', "JSON"), (b"[1]", "object"), (b'{"id": 3}', "contents"), (b'{"contents": "\xe9"}', "UTF-8")],
)
def test_a_broken_line_is_named(tmp_path, line, cause):
    corpus = write_corpus(tmp_path / "c.jsonl", 2)
    corpus.write_bytes(corpus.read_bytes() + b"\n" + line)
    with pytest.raises(UserError, match=rf"c\.jsonl, line 4 .*{cause}"):
        load(corpus=corpus)


def test_the_cached_index_is_reused_and_follows_its_corpus(tmp_path):
    corpus, log = write_corpus(tmp_path / "c.jsonl"), Log()
    old = load(corpus=corpus)
    load(log, corpus=corpus)
    assert log.said[0].startswith("The index needs") and log.said[1:] == ["Loading the index"]
    write_rows(corpus, map(passage, reversed(range(21))))
    assert ids(load(corpus=corpus), "Land3") == ["3"]
    with pytest.raises(ServiceError, match="edited"):
        old.search(["Land3"], 1)


def test_a_named_index_is_refused_and_never_replaced(tmp_path):
    corpus, index = write_corpus(tmp_path / "c.jsonl"), tmp_path / "index"
    load(corpus=corpus, index=index)
    with pytest.raises(UserError, match="other passages"):
        load(corpus=write_rows(tmp_path / "d.jsonl", map(passage, reversed(range(20)))), index=index)
    with pytest.raises(UserError, match="is bm25, not dense"):
        load(corpus=corpus, index=index, method="dense")
    with pytest.raises(UserError, match="other files"):
        load(corpus=corpus, index=tmp_path)
    assert ids(load(corpus=corpus.rename(tmp_path / "moved.jsonl"), index=index), "Land3") == ["3"]
    (index / "data.csc.index.npy").write_bytes(b"")
    with pytest.raises(UserError, match="damaged"):
        load(corpus=tmp_path / "moved.jsonl", index=index)


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """Two tiny random BERTs of one shape."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({w: n for n, w in enumerate(["?", *(f"w{n}" for n in range(300))])}, "?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folders = [tmp_path_factory.mktemp("encoder") for _ in range(2)]
    for seed, folder in enumerate(folders):
        torch.manual_seed(seed)
        size = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        model = BertModel(BertConfig(vocab_size=301, **size))
        model.embeddings.word_embeddings.weight.data *= 20
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return [str(folder) for folder in folders]


def test_real_e5_in_batches_equals_one_text_at_a_time():
    import torch

    from abbel_cli.retrieval.encoder import Encoder

    try:
        encoder = Encoder("intfloat/e5-small-v2", "fp32")
    except UserError as error:
        pytest.skip(str(error))
    texts = ["Paris is the capital of France.", "Cats purr.", "long " * 300, "", "Rust is iron oxide, and is red."]
    vectors = encoder.encode(texts, "passage")
    for text, vector in zip(texts, vectors):
        tokens = encoder.tokenizer(f"passage: {text}", truncation=True, max_length=256, return_tensors="pt")
        with torch.no_grad():
            mean = encoder.model(**tokens.to(encoder.model.device)).last_hidden_state[0].mean(0).cpu()
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-5)
    asked = encoder.encode(
        ["which French city is the seat of government", "why do metals turn red when they corrode"], "query"
    )
    assert (asked @ vectors.T).argmax(1).tolist() == [0, 4]


def test_flat_search_is_exact_and_never_pads(tmp_path, encoders):
    corpus, texts = random_corpus(tmp_path / "c.jsonl", 30)
    index = load(corpus=corpus, encoder=encoders[0])
    cosines = index.encoder.encode(texts, "passage") @ index.encoder.encode(["w1 w2"], "query")[0]
    hits = index.search(["w1 w2"], 100)[0]
    assert len(hits) == len({hit.passage["id"] for hit in hits}) == 30
    assert [hit.score for hit in hits] == pytest.approx([cosines[int(hit.passage["id"])] for hit in hits], abs=0.01)
    assert [hit.score for hit in hits] == sorted((hit.score for hit in hits), reverse=True)


@pytest.mark.parametrize("compression", ["sq8", "pq"])
def test_a_compressed_index_is_smaller_and_finds_the_same_passages(tmp_path, encoders, compression):
    corpus, texts = random_corpus(tmp_path / "c.jsonl", 1000)
    index = load(corpus=corpus, index=tmp_path / "i", encoder=encoders[0], compression=compression)
    assert (tmp_path / "i" / "vectors.faiss").stat().st_size < 1000 * 64 * 4 / 2.5
    assert sum(str(row) in ids(index, texts[row]) for row in range(0, 1000, 20)) >= 45
    with pytest.raises(UserError, match="1,000 passages"):
        load(corpus=write_corpus(tmp_path / "d.jsonl"), encoder=encoders[0], compression=compression)


def test_a_dense_index_remembers_its_encoder_and_refuses_another(tmp_path, encoders):
    corpus, texts = random_corpus(tmp_path / "c.jsonl", 30)
    load(corpus=corpus, index=tmp_path / "i", encoder=encoders[0])
    assert ids(load(corpus=corpus, index=tmp_path / "i"), texts[7], 1) == ["7"]
    with pytest.raises(UserError, match="was not built with"):
        load(corpus=corpus, index=tmp_path / "i", encoder=encoders[1])


@pytest.mark.parametrize(("layout", "metric"), [("Flat", 0), ("Flat", 1), ("HNSW64", 0), ("SQ8", 0)])
def test_an_existing_faiss_file_is_checked_against_corpus_and_encoder(tmp_path, encoders, layout, metric):
    import faiss

    from abbel_cli.retrieval.encoder import Encoder

    (corpus, texts), file = random_corpus(tmp_path / "c.jsonl", 100), tmp_path / "theirs.index"
    theirs, vectors = faiss.index_factory(64, layout, metric), Encoder(encoders[0]).encode(texts, "passage")
    theirs.train(vectors)
    theirs.add(vectors)
    faiss.write_index(theirs, str(file))
    [best] = load(corpus=corpus, index=file, encoder=encoders[0]).search([texts[7]], 1)[0]
    assert best.passage["id"] == "7" and best.score == pytest.approx(1, abs=0.02)
    for other, encoder, cause in [
        (corpus, encoders[1], "are not those"),
        (random_corpus(tmp_path / "d.jsonl", 100, seed=1)[0], encoders[0], "are not those"),
        (random_corpus(tmp_path / "e.jsonl", 99)[0], encoders[0], "100 vectors .* 99 passages"),
    ]:
        with pytest.raises(UserError, match=cause):
            load(corpus=other, index=file, encoder=encoder)
    (tmp_path / "part_aa").write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(UserError, match="join all of its parts"):
        load(corpus=corpus, index=tmp_path / "part_aa", encoder=encoders[0])


HAS_PYSERINI = importlib.util.find_spec("pyserini") is not None


@pytest.mark.skipif(not HAS_PYSERINI, reason="pyserini and Java 21 are optional")
@pytest.mark.parametrize("stores_text", [True, False])
def test_a_lucene_index_is_searched_through_pyserini(tmp_path, stores_text):
    corpus, index = write_corpus(tmp_path / "in" / "c.jsonl"), tmp_path / "lucene"
    flags = ["--collection", "JsonCollection", "--input", corpus.parent, "--index", index, "--threads", "1"]
    subprocess.run([sys.executable, "-m", "pyserini.index.lucene", *flags, *["--storeRaw"] * stores_text], check=True)
    found = load(corpus=corpus, index=index).search(["Land3", "", "capital of Land5"], 1)
    assert [[hit.passage for hit in hits] for hits in found] == [[passage(3)], [], [passage(5)]]
    with pytest.raises(UserError, match="does not hold"):
        load(corpus=write_rows(tmp_path / "d.jsonl", map(passage, range(20, 40))), index=index)
    if stores_text:
        assert ids(load(index=index), "Land3") == ["3"]
    else:
        with pytest.raises(UserError, match="stores no text"):
            load(index=index)


@pytest.mark.skipif(HAS_PYSERINI, reason="pyserini is installed")
def test_a_lucene_index_names_the_extra_that_it_needs(tmp_path):
    (tmp_path / "segments_1").touch()
    with pytest.raises(UserError, match=r"\[pyserini\]"):
        load(index=tmp_path)


def test_bm25_finds_chinese_and_ignores_accents(tmp_path):
    texts = ["北京是中国的首都", "Un café à Łódź", "plain words"]
    index = load(corpus=write_rows(tmp_path / "c.jsonl", [{"contents": text} for text in texts]))
    assert [ids(index, query) for query in ("中国首都", "cafe", "lodz")] == [["0"], ["1"], ["1"]]
