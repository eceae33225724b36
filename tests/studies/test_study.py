import json
import shutil
from pathlib import Path

import pytest

from abbel_cli.runs.folder import Run
from tests.support.provider import serving


@pytest.fixture
def study(abbel, tiny):
    small = {"extends": "recall-terse", "model": str(tiny().folder), "precision": "fp32", "turns": 4, "steps": 1}
    small |= {"tasks_per_step": 1, "max_reply_tokens": 4, "warm_start_steps": 1, "test": {"episodes": 2}}
    Path("small.yaml").write_text(json.dumps(small))
    return lambda *flags: abbel("study", "small.yaml", "--out", "s", "--workers", 1, *flags)


def test_a_study_shares_warm_starts_survives_a_failed_run_and_continues(study):
    Path("broken.py").write_text("def advantage(group):\n    return []")
    flags = ["--vary", "advantage=broken.py:advantage,mean", "--seeds", 3, "--test-vary", "turns=4,8", "--json"]
    result = study(*flags)
    assert result.refused("advantage=advantage-seed3 failed", "a finite number for each episode")
    rows = json.loads(result.out)["rows"]
    assert [(row["turns"], row["step"], row["episodes"]) for row in rows] == [
        (4, 0, 2),
        (4, 1, 2),
        (8, 0, 2),
        (8, 1, 2),
    ]
    first, second = (file.stat() for file in Path("s").glob("*/checkpoints/step_0/model.safetensors"))
    assert first.st_ino == second.st_ino and Path("s/report/report.html").exists()
    before = Run(Path("s/advantage=mean-seed3")).metrics()
    assert study("--vary", "advantage=mean", *flags[2:]).json["rows"] == rows
    assert Run(Path("s/advantage=mean-seed3")).metrics() == before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--vary", "mdoe=abbel,full"], ["mdoe", "mode"]),
        (["--test-vary", "trns=4,8"], ["trns", "turns"]),
        (["--vary", "mode"], ["mode=abbel,window"]),
        (["--vary", "mode=abbel,window", "--max-prompt-tokens", 30], ["one turn", "--max-prompt-tokens"]),
        (["--vary", "mode=abbel,full", "--keep-turns", 2], ["--keep-turns", "no effect"]),
        (["--vary", "lr=1,2", "--lr", 3], ["lr"]),
    ],
)
def test_a_mistake_is_refused_before_any_work(study, flags, words):
    assert study(*flags).refused(*words) and not Path("s").exists()


def test_a_study_too_large_for_the_disk_is_refused(study, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert study("--seeds", "1,2,3").refused("GiB", "--keep-checkpoints") and not Path("s").exists()


def test_a_hosted_model_is_studied_without_training(abbel):
    with serving(lambda body: "<belief>b</belief><action>hall</action>") as server:
        hosted = ["--model", "m", "--base-url", server.url, "--episodes", 3, "--keep-turns", 2]
        command = ["study", "whereabouts", *hosted, "--vary", "mode=abbel,window", "--test-vary", "turns=4,6", "--json"]
        rows, bought = abbel(*command).json["rows"], len(server.requests)
        assert abbel(*command).json["rows"] == rows and len(server.requests) == bought == 3 * (5 + 7 + 1 + 1)
    assert {(row["mode"], row["turns"]) for row in rows} == {(m, n) for m in ("abbel", "window") for n in (4, 6)}


def test_an_evaluation_has_a_row_for_each_value_of_any_setting(abbel, study):
    rows = abbel("eval", "small.yaml", "--vary", "mode=abbel,history", "--vary", "people=2,3", "--json").json
    assert [(row["mode"], row["people"]) for row in rows] == [("abbel", 2), ("abbel", 3), ("full", 2), ("full", 3)]
    assert abbel("eval", "small.yaml", "--vary", "peeple=2").refused("people")
    assert abbel("eval", "small.yaml", "--vary", "keep-turns=1,2").refused("no effect")


def test_several_recipes_are_compared_and_each_run_may_have_several_ranks(abbel, study):
    Path("other.yaml").write_text("extends: small.yaml\nlr: 0.001")
    result = abbel("study", "small.yaml", "other.yaml", "--gpus", 2, "--workers", 1, "--out", "s", "--json")
    assert {(row["setting"], row["step"]) for row in result.json["rows"]} >= {("small", 1), ("other", 1)}
    assert len(list(Path("s/other-seed0/checkpoints/step_1/optimizer").iterdir())) == 2
