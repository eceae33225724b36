import csv
import json
import subprocess
import sys

import pytest

from abbel_cli.runs.recipe import SHIPPED, shipped_recipes
from tests.reporting.folders import scored, write_eval, write_run

PAPER = SHIPPED / "lock" / "published.csv"
pytestmark = pytest.mark.usefixtures("charts")


def read_csv(file):
    with file.open(newline="", encoding="utf-8") as opened:
        return list(csv.DictReader(opened))


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "lock-abbel-seed1", {0: scored(-1, -1, 0.5), 140: scored(-1, 1, 1)})


def test_the_table_the_csv_and_the_json_agree(abbel, run):
    shown = abbel("report", run)
    assert shown.code == 0 and "66.7% ± 33.3%" in shown.out and "+33.3% ± 33.3%" in shown.out
    record = json.loads((run / "report" / "report.json").read_text())
    assert record["format"] == 1 and record == abbel("report", run, "--json").json
    for name, rows in (("summary", record["rows"]), ("comparisons", record["comparisons"])):
        assert read_csv(run / "report" / f"{name}.csv") == [{k: str(v) for k, v in row.items()} for row in rows]


def test_a_real_training_and_sweep(abbel, toy_recipe):
    assert abbel("train", toy_recipe, "--out", "run").code == 0
    swept = abbel("eval", "--ckpts", "run", "--trust-code", "--json").json
    result = abbel("report", "run", "--json").json
    assert [(row["setting"], row["step"]) for row in result["rows"]] == [("run", 0), ("run", 2)]
    assert [row["reward"] for row in result["rows"]] == pytest.approx([row["reward"] for row in swept])
    assert result["comparisons"][0]["tasks"] == 6 and "training" in result["figures"]


def test_opening_a_run_runs_none_of_its_code_and_imports_no_torch(tmp_path):
    code = tmp_path / "env.py"
    code.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    run = write_run(tmp_path / "run", {0: scored(0, turns=1)}, env=f"{code}:Env", grader=f"{code}:grade")
    (run / "recipe.yaml").write_text(f"env: {code}:Env\ngrader: {code}:grade\n")
    script = "import sys; sys.modules['torch'] = None; from abbel_cli.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, "report", run], check=True, capture_output=True)
    assert (run / "report" / "report.html").exists() and not (tmp_path / "ran").exists()


def test_names_stay_text_in_the_terminal_and_in_spreadsheets(abbel, tmp_path):
    names = ["=1+1", "@SUM(A1)", "-2+3", "[bold red]x[bold]\x1b[2J"]
    for name in names:
        write_eval(tmp_path / "eval", scored(-1, metrics={"+cmd[blink]": 1.0}), model=name)
    shown = abbel("report", "eval")
    assert "[bold red]x[bold]\\x1b[2J" in shown.out and "+cmd[blink]" in shown.out and "\x1b" not in shown.out
    rows = read_csv(tmp_path / "eval" / "report" / "summary.csv")
    assert [row["setting"] for row in rows] == [*(f"'{name}" for name in names[:3]), names[3]]
    assert (rows[0]["reward"], rows[0]["'+cmd[blink]"]) == ("-1.0", "1.0")


@pytest.mark.parametrize(
    "file, text, words",
    [
        ("eval/test/episodes.jsonl", "{}\n", ["episodes.jsonl", "line 1"]),
        ("eval/test/eval.json", '{"format": 1, "cells": {}}', ["eval/test", "damaged"]),
        ("run.json", '{"format": 99}', ["broken", "upgrade"]),
        ("metrics.jsonl", "oops\n", ["metrics.jsonl", "damaged"]),
        ("episodes/step_1.jsonl", "oops\n", ["step_1.jsonl", "line 1"]),
    ],
)
def test_a_damaged_file_is_named_and_the_rest_is_kept(abbel, run, tmp_path, file, text, words):
    broken = write_run(tmp_path / "broken", {0: scored(1)}, lr=1)
    (broken / file).parent.mkdir(exist_ok=True)
    (broken / file).write_text(text)
    assert abbel("report", broken, run, "--out", "out").refused(*words)
    assert [row["setting"] for row in read_csv(tmp_path / "out" / "summary.csv")].count("lock-abbel") == 2


def test_a_folder_that_is_no_run_is_named(abbel, run, tmp_path):
    assert abbel("report", run, "nowhere", "--out", "out").refused("nowhere", "not a run")
    assert "nowhere" in (tmp_path / "out" / "report.html").read_text()
    assert abbel("report", tmp_path).refused(f"{tmp_path}/*")
    assert abbel("report", run, "out", "--out", "out").code == 0  # As `runs/*` names an earlier report.
    assert abbel("report", write_run(tmp_path / "new", {})).refused("no episodes yet")


def test_it_never_writes_among_other_files(abbel, run):
    assert abbel("report", run, "--out", run).refused("already holds other files")


def test_an_evaluation_in_progress_is_read_up_to_its_last_whole_line(report, run):
    with (run / "eval" / "test" / "episodes.jsonl").open("a") as log:
        log.write('{"env": "to')
    assert [row["episodes"] for row in report(run)["rows"]] == [3, 3]


def test_the_papers_figures_stand_beside_ours(report, charts, run):
    result = report(run, "--published", PAPER)
    assert [(row["published_regret"], row.get("published_success")) for row in result["rows"]] == [
        (14.13, None),
        (10.85, 0.7),
    ]
    [theirs] = [series for series in charts["regret_by_step"].panels[0].series if series.role == "published"]
    assert list(theirs.points) == list(range(0, 160, 20))
    assert "2512.20111" in result["notes"][0] and "lock-abbel-domain, lock-full," in result["notes"][1]
    assert {row["setting"] for row in read_csv(PAPER)} <= shipped_recipes().keys()


def test_published_figures_as_a_spreadsheet_saves_them(report, run, tmp_path):
    (tmp_path / "p.csv").write_bytes(
        b'\xef\xbb\xbfSetting; Step;Success;Note;\r\n;;;\r\n"lock-abbel";140.0;70%;ok;\r\n'
    )
    assert report(run, "--published", "p.csv")["rows"][1]["published_success"] == 0.7


@pytest.mark.parametrize(
    "text, words",
    [
        ("name,step,regret\na,0,1", ["begin with column names"]),
        ("setting;step;regret\na;0;9,66", ["line 2", "9,66", "9.66"]),
        ("setting,step,regret\na,0,9,66", ["line 2", "4 cells"]),
        ("setting,step,regret,\na,0,9,66", ["line 2", "4 cells"]),
        ("setting,step,regret\na,0,1\na,1,n/a", ["line 3", "regret", "n/a"]),
        ("setting,step,success\na,0,75", ["line 2", "75%"]),
        ("setting,step,regret\na,0.5,1", ["line 2", "whole number"]),
        ("setting,step,regret\n,0,1", ["line 2", "no setting"]),
    ],
)
def test_a_mistake_in_published_figures_is_named(abbel, run, tmp_path, text, words):
    (tmp_path / "p.csv").write_text(text)
    assert abbel("report", run, "--published", "p.csv").refused("p.csv", *words)


def test_two_published_values_for_one_point_are_refused(abbel, run, tmp_path):
    (tmp_path / "p.csv").write_text("setting,step,regret\nlock-abbel,0,1\nlock-abbel,0,2")
    assert abbel("report", run, "--published", "p.csv").refused("lock-abbel", "two values of regret")
