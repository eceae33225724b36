"""A real disk of 16 MiB fills up. The test runs itself again inside bubblewrap, which can mount one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import TOY_ENV
from tests.soak.results import contents
from tests.support.qa import write_questions

SIZE = 2**24


@pytest.fixture
def disk(request, tmp_path):
    """None outside bubblewrap, once the run inside has passed."""
    if folder := request.config.getoption("--small-disk"):
        return Path(folder)
    (folder := tmp_path / "disk").mkdir()
    mount = ["bwrap", "--dev-bind", "/", "/", "--size", str(SIZE), "--tmpfs", folder]
    if not shutil.which("bwrap") or subprocess.run([*mount, "true"]).returncode:
        pytest.skip("bubblewrap cannot mount a small disk here")
    options = ["--small-disk", folder, "--basetemp", tmp_path / "inner", "-p", "no:cacheprovider"]
    options += [] if (seed := request.config.getoption("--soak")) is None else ["--soak", str(seed)]
    inner = [*mount, sys.executable, "-m", "pytest", request.node.nodeid, *options]
    done = subprocess.run(inner, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return None


def test_a_full_disk_is_named_and_loses_nothing(abbel, toy_recipe, disk, soak, rng):
    if disk is None:
        return
    out, filler = disk / "out", disk / "filler"
    abbel("train", toy_recipe, "--lora-rank", 4, "--out", "run")
    train = ["train", toy_recipe, "--save-every", 1, "--out", out]
    prepare = ["prepare-data", "qa", "--from", write_questions(Path("nq.jsonl"), 2000), "--out", out]
    sweep = ["eval", TOY_ENV, "--ckpts", "run", "--concurrency", 1, "--out", out]
    # What is finished before the disk fills, what comes then, and the room that it cannot do with.
    jobs = [
        ([*train, "--steps", 1], [*train, "--steps", 3], 1_000_000),
        ([*train, "--lora-rank", 4, "--steps", 1], [*train, "--lora-rank", 4, "--steps", 3], 150_000),
        ([*sweep, "--steps", 0], sweep, 20_000),
        (prepare, [*prepare, "--seed", 1], 300_000),
        (["--version"], ["export", "run", "--out", out], 300_000),
    ]
    for before, after, room in jobs:
        assert abbel(*before).code == abbel(*after).code == 0
        expected, tries = contents(out), 12 if soak else 3
        for attempt in range(tries):
            shutil.rmtree(out)
            abbel(*before)
            saved = contents(out / "checkpoints/step_1") if before[0] == "train" else None
            filler.write_bytes(bytes(shutil.disk_usage(disk).free - int(room * (attempt + rng.random()) / tries)))
            result = abbel(*after)
            assert result.code and os.strerror(28) in result.err.splitlines()[-1], result.err
            assert saved is None or contents(out / "checkpoints/step_1") == saved
            filler.unlink()
            assert abbel(*after).code == 0 and contents(out) == expected
        shutil.rmtree(out)
