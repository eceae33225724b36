import csv
import json
from itertools import combinations
from statistics import fmean

from pytest import approx

from abbel_cli.commands.display import console, summary_tables
from tests.reporting.folders import episode, scored, write_eval, write_run

TRIES = {"a": (1, 0, 0, 0, 0), "b": (0, 0, 0, 0, 0, 0), "c": (1, 1, 0, 1, 0)}
LEVELS = {"a": "hard", "b": "hard", "c": "=easy"}


def episodes(tries=TRIES):
    flat = [(name, reward) for name, rewards in tries.items() for reward in rewards]
    return [episode(n, reward, task={"q": name, "level": LEVELS[name]}) for n, (name, reward) in enumerate(flat)]


def test_pass_at_k_is_the_share_of_all_k_tries_that_hold_a_success(report, tmp_path):
    folder = write_eval(tmp_path / "eval", [*episodes(), episode(99, None, task={"q": "a", "level": "hard"})])
    wanted = {f"pass@{k}": fmean(fmean(map(any, combinations(t, k))) for t in TRIES.values()) for k in (2, 4, 5)}
    for [row] in (json.loads((folder / "summary.json").read_text()), report(folder)["rows"]):
        assert {name: row[name] for name in row if "@" in name and "_sem" not in name} == approx(wanted)


def test_there_is_no_pass_at_k_without_repeats_and_seeds_do_not_share_tries(report, tmp_path):
    runs = [write_run(tmp_path / f"a-seed{seed}", {1: scored(seed, 0)}, seed) for seed in (0, 1)]
    assert "pass@2" not in report(*runs)["rows"][0]
    runs = [write_run(tmp_path / f"b-seed{seed}", {1: episodes({"a": (seed, 0)})}, seed) for seed in (0, 1)]
    [row] = report(*runs)["rows"]
    assert (row["pass@2"], row["pass@2_sem"]) == approx((0.5, 0.5))


def test_results_by_a_column_and_by_task(abbel, report, tmp_path):
    folder = write_eval(tmp_path / "eval", episodes(), baselines={"random_success": 0.1})
    rows = report(folder, "--by", "level")["breakdown"]
    assert [(r["level"], r["episodes"], r["success"]) for r in rows] == [("hard", 11, 1 / 11), ("=easy", 5, 0.6)]
    with (tmp_path / "out" / "breakdown.csv").open() as file:
        assert [row["level"] for row in csv.DictReader(file)] == ["hard", "'=easy"]
    rows = report(folder, "--by", "task")["breakdown"]
    assert [(row["task"][0], row["success"]) for row in rows] == [("b", 0), ("a", 0.2), ("c", 0.6)]
    assert "By level" in abbel("report", folder, "--by", "level").out
    report(folder)
    assert not (tmp_path / "out" / "breakdown.csv").exists()


def test_an_unknown_column_is_refused_before_anything_is_written(abbel, tmp_path):
    folder = write_eval(tmp_path / "eval", episodes())
    assert abbel("report", folder, "--by", "lvl").refused("'lvl'", "task, q, level")
    assert not (folder / "report").exists()


def test_a_table_too_wide_for_the_terminal_repeats_its_row_names(capsys):
    figures = {f"figure_{n}{end}": 0.5 for n in range(20) for end in ("", "_sem")}
    console().print(summary_tables([{"env": "toy", "step": step, **figures} for step in (111, 222)]))
    lines = [line for line in capsys.readouterr().out.splitlines() if "0.500" in line]
    assert [line.split()[0] for line in lines] == ["111", "222"] * 2
    assert sum(line.count("0.500 ± 0.500") for line in lines) == 40
