"""abbel as a shell meets it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from abbel_cli.cli import COMMANDS


def complete(line):
    words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" ")), "_ABBEL_COMPLETE": "complete_bash"}
    done = subprocess.run([sys.executable, "-m", "abbel_cli"], env=os.environ | words, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("abbel tr", ["train"]),
        ("abbel retriever st", ["status"]),
        ("abbel train combolock --voc", ["--vocab"]),
        ("abbel train no-such-recipe --lora", []),
        ("abbel eval --ckpts nowhere --epis", ["--episodes"]),
    ],
)
def test_completion(line, offered):
    assert complete(line) == offered


def test_piped_output_is_plain(abbel, toy_recipe):
    results = [abbel("train", toy_recipe, "--out", "run"), abbel("eval", "--ckpts", "run", "--trust-code")]
    for result in [*results, abbel("env", "list"), abbel("train", "--help"), abbel("report", "run")]:
        assert result.code == 0 and result.out and not set("\x1b\r") & set(result.out + result.err)


def test_the_manual_names_every_command():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    assert [name for name in COMMANDS if f"`{name}" not in page] == []
