import asyncio
import csv
import json

import pytest

from abbel_cli.engines.clients import Clients
from abbel_cli.envs.setup import open_environment
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.tasks.colbench import data as colbench
from abbel_cli.util.progress import Progress
from tests.support.colbench import shipping_task, write_tasks


def texts(tasks):
    return {task["problem_description"] for task in tasks}


def load(source, test_source=None):
    return colbench.load(source, Progress(), test_source).splits


def test_one_file_is_split_three_ways_whatever_its_order(tmp_path):
    splits = load(write_tasks(tmp_path / "a.jsonl", range(50)))
    assert [len(texts(tasks)) for tasks in splits.values()] == [41, 4, 5]
    assert len(set.union(*map(texts, splits.values()))) == 50
    shuffled = load(write_tasks(tmp_path / "b.jsonl", [*reversed(range(50)), *range(50)]))
    assert list(map(texts, shuffled.values())) == list(map(texts, splits.values()))


def test_a_task_in_both_files_is_only_tested(tmp_path):
    train = write_tasks(tmp_path / "backend_tasks" / "train.jsonl", range(30))
    test = write_tasks(tmp_path / "backend_tasks" / "test.jsonl", range(20, 35))
    assert load(tmp_path) == load(train, test)
    assert [len(tasks) for tasks in load(tmp_path).values()] == [18, 2, 15]


def test_the_hubs_faulty_rows_are_named_and_its_test_is_cut_to_the_papers(tmp_path, monkeypatch):
    train = write_tasks(tmp_path / "backend_tasks" / "train.jsonl")
    write_tasks(tmp_path / "backend_tasks" / "test.jsonl", range(100, 1200))
    train.write_text(train.read_text() + '{"problem_description": "x"}\n')
    monkeypatch.setattr(colbench, "fetch", lambda dataset, name: tmp_path / name)
    notes, progress = [], Progress()
    progress.note = notes.append
    assert [len(tasks) for tasks in colbench.load(None, progress).splits.values()] == [18, 2, 1024]
    assert len(notes) == 1 and "line 21" in notes[0]


def test_a_file_is_tested_whole_unless_it_was_trained_on(tmp_path):
    def tested(trained_on, data):
        address = {"simulator_model": "user", "simulator_url": "http://127.0.0.1:1/v1"}  # It is never called.
        recipe = load_recipe("colbench").overridden({"data": trained_on} if trained_on else {})

        async def main():
            async with Clients() as clients:
                return await open_environment(recipe.for_evaluation({"data": data, **address}), clients)

        return texts(asyncio.run(main()).tasks("test"))

    first, copy = write_tasks(tmp_path / "a.jsonl"), write_tasks(tmp_path / "copy.jsonl")
    other = write_tasks(tmp_path / "b.jsonl", range(50, 70))
    assert len(tested(None, first)) == len(tested(first, other)) == 20
    assert tested(first, first) == tested(first, copy) == texts(load(first)["test"])


def test_a_prepared_folder_holds_the_same_splits_and_the_check_lists_faulty_tasks(abbel, tmp_path):
    file = write_tasks(tmp_path / "a.jsonl", [1, 2, 3, "1 / 0"])
    result = abbel("prepare-data", "colbench", "--from", file, "--out", "ready", "--check", "--json").json
    assert load(tmp_path / "ready") == load(file) and result["tasks"] == {"train": 2, "validation": 1, "test": 1}
    (faulty,) = result["faulty"]
    assert (faulty["row"], faulty["pass_rate"]) == (4, 0) and "ZeroDivisionError" in faulty["cause"]
    assert "3 of 4 references" in abbel("prepare-data", "colbench", "--from", file, "--out", "ready", "--check").out


def test_tests_may_be_a_list_a_tables_cell_or_padded_with_nulls(tmp_path):
    task = shipping_task()
    tests = task["test_cases"]
    forms = [list(tests.values()), {**tests, "other": None}]
    (tmp_path / "a.json").write_text(json.dumps([{**task, "test_cases": form} for form in forms]))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([task, {**task, "test_cases": json.dumps(tests)}.values()])
    read = colbench.read_tasks(tmp_path / "a.json") + colbench.read_tasks(tmp_path / "a.csv")
    assert read == [{**task, "row": row} for row in (1, 2, 1)]


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"ground_truth": None}, "ground_truth"),
        ({"problem_description": " "}, "problem_description"),
        ({"test_cases": {}}, "test_cases"),
        ({"test_cases": {"test1": 5}}, "test_cases"),
        ({"test_cases": "f(1)"}, "test_cases"),
    ],
)
def test_a_malformed_record_is_named_by_row(abbel, tmp_path, change, named):
    file = write_tasks(tmp_path / "a.jsonl", range(2))
    file.write_text(file.read_text() + json.dumps({**shipping_task(), **change}))
    assert abbel("prepare-data", "colbench", "--from", file, "--out", "ready").refused("a.jsonl, line 3", named)
    assert not (tmp_path / "ready").exists()


def test_an_empty_file_or_folder_is_refused(abbel, tmp_path):
    assert abbel("prepare-data", "colbench", "--from", write_tasks(tmp_path / "a.jsonl", [])).refused("no tasks")
    assert abbel("prepare-data", "colbench", "--from", tmp_path).refused("train.jsonl")
