"""A run and its evaluation as each format version stored them. Every later release must open them whole.

Never regenerate these folders. Their absolute paths are written as @HERE@, and all start from the model in `format_1`.
"""

import json
import shutil
from pathlib import Path

import pytest

from abbel_cli.runs.folder import Run


@pytest.fixture(autouse=True, params=["format_1", "format_2"])
def stored(abbel, tmp_path, request):
    shutil.copytree(Path(__file__).parent / "format_1" / "model", tmp_path / "model")
    shutil.copytree(Path(__file__).parent / request.param / "run", tmp_path / "run")
    for file in tmp_path.rglob("*"):
        if file.suffix in (".json", ".jsonl", ".yaml"):
            file.write_bytes(file.read_bytes().replace(b"@HERE@", bytes(tmp_path)))


def test_its_evaluation_opens_and_can_be_played_again(abbel):
    summary = json.loads(Path("run/eval/test/summary.json").read_text())
    for out in ("run/eval/test", "again"):
        rows = abbel("eval", "--ckpts", "run", "--episodes", 2, "--out", out, "--json").json
        assert [{name: row[name] for name in old} for row, old in zip(rows, summary, strict=True)] == summary


def test_its_training_continues(abbel):
    before = Run(Path("run")).metrics()
    assert "from step 2" in abbel("train", "run/recipe.yaml", "--out", "run", "--steps", 3).err
    *kept, new = Run(Path("run")).metrics()
    assert kept == before and new["kl"] > 0


def test_it_can_be_exported(abbel):
    assert abbel("export", "run", "--out", "merged").code == 0 and Path("merged/agent.json").exists()


def test_it_can_be_reported(abbel):
    assert abbel("report", "run").code == 0 and Path("run/report/report.html").exists()


def test_a_later_format_is_refused(abbel):
    Path("run/run.json").write_text('{"format": 999}')
    assert abbel("train", "demo", "--out", "run").refused("format version 999", "upgrade")
