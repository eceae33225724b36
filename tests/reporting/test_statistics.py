import json
from math import sqrt
from statistics import fmean, stdev

import numpy as np
import pytest
from pytest import approx

from abbel_cli.reporting.pooling import paired, pooled_estimate
from tests.reporting.folders import episode, scored, write_eval, write_run


def sem(values):
    return stdev(values) / sqrt(len(values))


def test_one_seed_gives_the_rows_of_its_summary(report, tmp_path):
    run = write_run(tmp_path / "run", {0: scored(1, 0, None, 0.5), 10: scored(1, 1, 0, 0.25, turns=3)})
    rows = report(run)["rows"]
    stored = json.loads((run / "eval" / "test" / "summary.json").read_text())
    assert len(rows) == len(stored) == 2 and rows[0]["errors"] == 1
    for row, summary in zip(rows, stored):
        del summary["run"]
        assert {name: row[name] for name in summary} == approx(summary)


def test_seeds_are_pooled_over_their_means(report, tmp_path):
    rewards = {1: (1, 1, 1, 0), 2: (0, 0, 1, 0), 3: (1, 0)}
    runs = [write_run(tmp_path / f"study-abbel-seed{s}", {10: scored(*r)}, s) for s, r in rewards.items()]
    [row] = report(*runs)["rows"]
    assert (row["setting"], row["seeds"], row["episodes"]) == ("study-abbel", 3, 10)
    assert (row["reward"], row["reward_sem"]) == approx((0.5, 0.25 / sqrt(3)))


def test_a_shared_starting_model_counts_once(report, tmp_path):
    start, ends = (1, 0, 0, 0), {1: (1, 1, 1, 0), 2: (1, 1, 0, 0)}
    runs = [write_run(tmp_path / f"a-seed{s}", {0: scored(*start), 9: scored(*e)}, s, True) for s, e in ends.items()]
    result = report(*runs)
    first = result["rows"][0]
    assert (first["seeds"], first["episodes"], first["reward_sem"]) == (1, 4, approx(sem(start)))
    [gain] = result["comparisons"]
    assert gain["reward"] == approx(0.375)
    assert gain["reward_sem"] == approx(sqrt(sem([0.75, 0.5]) ** 2 + sem([0, 1, 0.5, 0]) ** 2))


def test_differences_are_paired_by_index_and_task(report, tmp_path):
    before = scored(0.1, 0.5, 0.9, 0.3, None, 0.7)
    after = [*scored(0.2, 0.7, 1.0), episode(3, 9.0, task={"secret": "another"}), episode(4, 9.0)]
    [gain] = report(write_run(tmp_path / "run", {0: before, 5: scored(0), 10: after[::-1]}))["comparisons"]
    assert (gain["step"], gain["against"], gain["against_step"], gain["tasks"]) == (10, "run", 0, 3)
    assert (gain["reward"], gain["reward_sem"]) == approx((fmean([0.1, 0.2, 0.1]), sem([0.1, 0.2, 0.1])))


def test_settings_are_compared_seed_by_seed_at_the_last_step_that_both_have(report, tmp_path):
    runs = [write_run(tmp_path / f"a-seed{s}", {10: scored(s, s)}, s) for s in (1, 2, 3)]
    runs += [
        write_run(tmp_path / f"b-seed{s}", {10: scored(2 * s, 2 * s + 1), 20: scored(0)}, s, lr=1) for s in (3, 1, 2)
    ]
    [gap] = report(*runs)["comparisons"]
    assert (gap["setting"], gap["step"], gap["against"], gap["against_step"]) == ("b", 10, "a", 10)
    assert (gap["reward"], gap["reward_sem"]) == approx((2.5, sem([1.5, 2.5, 3.5])))


def test_evaluations_with_other_seeds_add_episodes_and_are_never_paired(report, tmp_path):
    folders = [write_eval(tmp_path / f"e{seed}", scored(seed, 1), seed=seed) for seed in (0, 1)]
    result = report(*folders, write_eval(tmp_path / "other", scored(1, 1), model="other", seed=2))
    row = result["rows"][0]
    assert (row["seeds"], row["episodes"], row["reward_sem"]) == (1, 4, approx(sem([0, 1, 1, 1])))
    assert [(gap["tasks"], "reward" in gap) for gap in result["comparisons"]] == [(0, False)]


def test_a_folder_named_twice_counts_once(report, tmp_path):
    run = write_run(tmp_path / "run", {0: scored(1, 0)})
    assert report(run, run / "eval" / "test", run)["rows"] == report(run)["rows"]


@pytest.mark.parametrize("ours, theirs", [([1], [1]), ([1, 2, 3], [1, 2, 3]), ([1, 2, 3], [4, 5]), ([1, 2, 3], [1])])
def test_standard_errors_match_the_spread_of_repeated_experiments(ours, theirs):
    """Tasks differ much in difficulty, which pairing must cancel. Seeds, where there are several, differ too."""
    rng = np.random.default_rng(0)

    def side(seeds, difficulty):
        luck = 0.3 * (len(seeds) > 1)
        return [
            (seed, dict(zip(np.ndindex(20), difficulty + rng.normal(0, luck) + rng.normal(size=20)))) for seed in seeds
        ]

    trials = [paired(side(ours, hard), side(theirs, hard)) for hard in rng.normal(0, 5, (600, 20))]
    lock_folder = sqrt(fmean(trial.sem**2 for trial in trials))
    assert 0.9 < lock_folder / stdev(trial.mean for trial in trials) < 1.2


def test_the_papers_example_of_a_standard_error():
    assert pooled_estimate([{(task,): float(task < 36) for task in range(40)}]).sem == approx(0.048, abs=5e-4)


def labels(result):
    return [(row["setting"], row["seeds"]) for row in result["rows"]]


def test_runs_without_a_common_name_are_labelled_by_the_settings_that_differ(report, tmp_path):
    plan = {"mon": (1, 0.1), "tue": (2, 0.1), "wed": (1, 0.2), "thu": (2, 0.2)}
    runs = [write_run(tmp_path / name, {1: scored(1)}, s, lr=lr, save_every=s) for name, (s, lr) in plan.items()]
    assert labels(report(*runs)) == [("lr=0.1", 2), ("lr=0.2", 2)]


def test_a_common_name_does_not_pool_other_settings(report, tmp_path):
    runs = [write_run(tmp_path / f"a-seed{seed}", {1: scored(1)}, seed, lr=seed) for seed in (1, 2)]
    assert labels(report(*runs)) == [("a (lr=1)", 1), ("a (lr=2)", 1)]


def test_other_tests_of_a_run_are_settings_of_their_own(report, tmp_path):
    run = write_run(tmp_path / "demo", {1: scored(1)})
    write_eval(run / "eval" / "test-vocab", scored(0), step=1, run="demo", vocab="abc")
    write_eval(run / "eval" / "untrained", scored(0))
    assert labels(report(run)) == [("demo", 1), ("demo (test.vocab=abc)", 1), ("untrained", 1)]


def test_a_renamed_run_is_not_taken_for_the_one_that_has_its_name_now(report, tmp_path):
    old = write_run(tmp_path / "run", {1: scored(0)}, lr=1).rename(tmp_path / "old")
    rows = report(old, write_run(tmp_path / "run", {1: scored(1)}, lr=2))["rows"]
    assert [(row["setting"], row["reward"]) for row in rows] == [("old", 0), ("run", 1)]


def test_a_servers_address_is_shown_without_its_secrets(report, tmp_path):
    urls = ["https://me:SECRET@a.example/v1", "https://b.example/v1?key=SECRET"]
    result = report(*(write_eval(tmp_path / str(n), scored(1), base_url=url) for n, url in enumerate(urls)))
    assert labels(result) == [("model (base_url=a.example)", 1), ("model (base_url=b.example)", 1)]
