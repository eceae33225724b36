"""A run and its evaluation as format version 1 stored them. Every later release must open them whole.

Never regenerate `format_1`. Its absolute paths are written as @HERE@.
"""

import json
import shutil
from pathlib import Path

import pytest

from abbel_cli.runs.folder import Run


@pytest.fixture(autouse=True)
def stored(abbel, tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1", tmp_path, dirs_exist_ok=True)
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


def test_it_can_be_reported(abbel):
    assert abbel("report", "run").code == 0 and Path("run/report/report.html").exists()


def test_a_later_format_is_refused(abbel):
    Path("run/run.json").write_text('{"format": 999}')
    assert abbel("train", "demo", "--out", "run").refused("format version 999", "upgrade")
