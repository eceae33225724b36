import gzip
import json
import random

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from abbel_cli.tasks.answers import normalize
from abbel_cli.tasks.qa import prepare as qa
from abbel_cli.tasks.qa.formats import Question
from tests.support.qa import SAMPLES, needs_samples, read_rows, write_questions, write_rows


def everything(folder):
    return sorted((row for split in qa.SPLITS for row in read_rows(folder / f"{split}.jsonl")), key=lambda r: r["id"])


def prepared(abbel, tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    result = abbel("prepare-data", "qa", "--from", name, "--out", "out")
    assert result.code == 0, result.err
    return everything(tmp_path / "out")


ROWS = [{"question": " Who, then? ", "answers": ["Röntgen", "W. R."]}, {"question": "when", "answers": [1969]}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("q.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("q.json", json.dumps(ROWS, indent=1)),
        ("q.json", "\n".join(map(json.dumps, ROWS))),
        ("q.jsonl.gz", gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0)),
        ("q.csv", 'question,answers\n"Who, then?",Röntgen | W. R.\nwhen,1969\n'),
        ("q.CSV", "\ufeff\r\nQuestion ; Answer;\r\nWho, then?;['Röntgen', 'W. R.'];\r\n;;\r\nwhen;1969;\r\n"),
        ("q.csv", "question,golden_answers\n\"Who, then?\",['Röntgen' 'W. R.']\nwhen,['1969']\n"),
        ("q.tsv", 'question\tanswer\nWho, then?\t["Röntgen", "W. R."]\nwhen\t1969'),
    ],
)
def test_every_form_of_a_users_file_gives_the_same_questions(abbel, tmp_path, name, content):
    rows = prepared(abbel, tmp_path, name, content)
    assert [(r["question"], r["answers"]) for r in rows] == [("Who, then?", ["Röntgen", "W. R."]), ("when?", ["1969"])]
    assert not (tmp_path / "out" / "corpus.jsonl").exists()


MUSIQUE = [
    {"title": "A", "paragraph_text": "One. Two.", "is_supporting": True},
    {"title": "B", "paragraph_text": "Three."},
]
BY_COLUMN = {
    "context": {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three."]]},
    "supporting_facts": {"title": ["A"], "sent_id": [0]},
}


@pytest.mark.parametrize(
    "row",
    [
        {"answer": "x", "context": [["A", ["One.", " Two."]], ["B", ["Three."]]], "supporting_facts": [["A", 0]]},
        {"answer": "x", **BY_COLUMN},
        {"golden_answers": ["x"], "metadata": BY_COLUMN},
        {"answer": "x", "answer_aliases": ["x"], "answerable": True, "paragraphs": MUSIQUE},
    ],
)
def test_paragraphs_become_a_corpus(abbel, tmp_path, row):
    [question] = prepared(abbel, tmp_path, "musique_ans_dev.jsonl", json.dumps({"id": "7", "question": "q", **row}))
    assert question == {"id": "7", "data_source": "musique", "question": "q?", "answers": ["x"], "gold": ["A"]}
    corpus = read_rows(tmp_path / "out" / "corpus.jsonl")
    assert corpus == [{"id": "0", "contents": '"A"\nOne. Two.'}, {"id": "1", "contents": '"B"\nThree.'}]


def test_mem1s_parquet_is_taken_apart_and_keeps_its_splits(abbel, tmp_path):
    (tmp_path / "mem1").mkdir()
    for split, asked in [("train", "a; b?; c?"), ("test", "d? ?; e?")]:
        row = {
            "data_source": "nq",
            "prompt": [{"role": "user", "content": f"Rules; more?; rules.\nAnswer the following questions: {asked}\n"}],
            "reward_model": {"ground_truth": {"target": [["1", "one"], ["2"]]}},
            "extra_info": {"split": split, "indices": [0, 1]},
        }
        parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "mem1" / f"{split}.parquet")
    for sources in (["mem1"], ["mem1/train.parquet", "--from", "mem1/test.parquet"]):
        assert abbel("prepare-data", "qa", "--out", "out", "--from", *sources).code == 0
        train, test = (read_rows(tmp_path / "out" / f"{split}.jsonl") for split in ("train", "test"))
        assert [(row["question"], row["answers"]) for row in train] == [("a; b?", ["1", "one"]), ("c?", ["2"])]
        assert [row["question"] for row in test] == ["d?", "e?"]


def test_the_hub_and_a_copy_of_it_give_the_papers_splits(abbel, tmp_path, monkeypatch):
    import datasets

    for source, split in [*qa.HUB_TEST.items(), *((name, "train") for name in qa.HUB_TEST), ("nq", "dev")]:
        rows = [{"id": f"{split}_{n}", "question": f"{source} {split} {n}", "golden_answers": ["x"]} for n in range(2)]
        write_rows(tmp_path / "hub" / source / f"{split}.jsonl", rows)

    def load_dataset(name, config, split):
        assert name == "RUC-NLPIR/FlashRAG_datasets"
        return datasets.Dataset.from_list(read_rows(tmp_path / "hub" / config / f"{split}.jsonl"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    wanted = {"train": {"nq": 2, "hotpotqa": 2}, "validation": {}, "test": dict.fromkeys(qa.HUB_TEST, 2)}
    for flags in ([], ["--from", "hub"]):
        assert abbel("prepare-data", "qa", "--json", *flags).json["questions"] == wanted


@given(
    st.lists(st.tuples(st.sampled_from("xy"), st.integers(0, 30), st.booleans(), st.integers(0, 9)), min_size=1),
    st.integers(0, 3),
)
def test_splits_are_disjoint_complete_and_blind_to_order(drawn, seed):
    questions = [
        Question("", source, f"The Q{n}!" if loud else f"q{n}?", ["a"], held_for={0: "test", 1: "validation"}.get(mark))
        for source, n, loud, mark in drawn
    ]

    def texts(given):
        return [{normalize(q.text) for q in chosen} for chosen in qa.split(given, seed, 0.2, 0.1).values()]

    train, validation, test = splits = texts(questions)
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == len({n for _, n, *_ in drawn})
    assert {normalize(q.text) for q in questions if q.held_for == "test"} <= test
    assert not {normalize(q.text) for q in questions if q.held_for} & train
    assert texts(random.Random(0).sample(questions, len(questions))) == splits


def test_the_seed_decides_the_split(abbel, tmp_path):
    write_questions(tmp_path / "q.jsonl")
    tests = []
    for seed in (0, 0, 1):
        assert abbel("prepare-data", "qa", "--from", "q.jsonl", "--out", "out", "--seed", seed).code == 0
        tests.append(read_rows(tmp_path / "out" / "test.jsonl"))
    assert len(tests[0]) == 8 and tests[0] == tests[1] != tests[2]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("q.jsonl", b'{"question": "a", "answer": "b"}\n\n{"question"', ["q.jsonl, line 3", "JSON"]),
        ("q.jsonl", b'{"question": "a", "answer": []}', ["line 1", "no answer"]),
        ("q.jsonl", b'{"question": " ", "answer": "b"}', ["line 1", "no question"]),
        ("q.jsonl", b'{"question": "a", "answer": "b", "ctxs": [{}]}', ["line 1", "title"]),
        ("q.jsonl", b"\n", ["no questions"]),
        ("q.csv", b"prompt,target\na,b", ["line 2", "`question`", "prompt"]),
        ("q.csv", b"question,answer\nwho, then,b", ["line 2", "3 cells"]),
        ("q.csv", b'question,answer\n"a,b\nc,d', ["line 2", "quotes"]),
        ("q.csv", b"question,answer\n\xe9,b", ["UTF-8"]),
        ("q.jsonl.gz", b"plain", ["gzip"]),
        ("q.parquet", b"PAR1", ["Parquet"]),
        ("q.xlsx", b"", [".csv"]),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_folder_whole(abbel, tmp_path, name, content, words):
    before = prepared(abbel, tmp_path, "good.json", json.dumps(ROWS))
    (tmp_path / name).write_bytes(content)
    assert abbel("prepare-data", "qa", "--from", name, "--out", "out").refused(*words)
    assert everything(tmp_path / "out") == before


@needs_samples
def test_the_real_samples(abbel):
    names = ["NQ-open.dev.jsonl", "nq-open-oracle.jsonl.gz", "hotpot_dev_distractor_500.json"]
    flags = [flag for name in [*names, "flashrag_nq_test_sample.jsonl"] for flag in ("--from", SAMPLES / name)]
    facts = abbel("prepare-data", "qa", "--json", *flags).json
    assert facts["questions"]["test"] == {"nq": 722, "hotpotqa": 100}
    assert (facts["passages"], facts["without_paragraphs"]) == (7535, {"nq": 955})
