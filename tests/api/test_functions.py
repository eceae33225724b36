import ast
import asyncio
import csv
import gc
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers

import abbel_cli
from abbel_cli import Progress, UserError, evaluate, play, train
from abbel_cli.util.concurrency import run_blocking
from abbel_cli.util.interrupts import interruptible
from tests.support.toy_env import Letters


@pytest.fixture
def small(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"steps": 1, "tasks_per_step": 2, "max_reply_tokens": 6, "lora_rank": 2, "lr": 1e-3}
    return {"model": tiny().folder, "precision": "fp32", "engine": "embedded", "progress": Progress(), **sizes}


def test_every_public_name_is_typed_and_loads_without_torch():
    tree = ast.parse(Path(abbel_cli.__file__).with_suffix(".pyi").read_text())
    assert {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)} - {None} == set(abbel_cli.__all__)
    code = "import sys, abbel_cli; assert 'pydantic' not in sys.modules; from abbel_cli import *"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], check=True)


def test_a_notebooks_class_and_grader_inside_a_running_loop(small, abbel):
    class Mine(Letters):
        __module__ = "notebook_cell"

    async def cell():
        result = train(Mine, out="run", turns=3, grader=lambda case: len(case.belief), test={"episodes": 3}, **small)
        return result, evaluate(Mine, ckpts="run", trust_code=False), play(Mine, model=small["model"], turns=1)

    result, rows, episode = asyncio.run(cell())
    assert (result["step"], result["settings"]["turns"]) == (1, 3)
    assert [(row["env"], row["step"], row["episodes"]) for row in rows] == [("mine", 0, 3), ("mine", 1, 3)]
    assert episode.task["split"] == "test" and episode.calls
    assert abbel("eval", "--ckpts", "run", "--trust-code").refused("Python session", "file")


def test_the_functions_give_what_the_commands_give(small, abbel):
    result = train(Letters, out=Path("run"), **small)
    again = abbel("train", "run/recipe.yaml", "--trust-code", "--out", "again", "--json").json
    assert [result[name] for name in ("reward", "loss")] == [again[name] for name in ("reward", "loss")]
    rows = evaluate(ckpts=["run"], trust_code=True, episodes=2, steps=[1], out="mine")
    assert rows == json.loads(Path("mine/summary.json").read_text()) and rows[0]["step"] == 1
    assert play("run", trust_code=True, task=1).index == 1


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: train("combolock", stepz=1), "did you mean steps"),
        (lambda: train(Letters(None)), "class itself"),
        (lambda: train(dict), "not an environment"),
        (lambda: evaluate(ckpts="nowhere"), "not a run folder"),
    ],
)
def test_mistakes_raise_user_errors(small, call, words):
    with pytest.raises(UserError, match=words):
        call()


def test_an_interrupt_in_a_notebook_lets_the_job_clean_up():
    events = []

    async def job():
        try:
            await asyncio.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            events.append("saved")
            raise

    async def cell():
        with pytest.raises(KeyboardInterrupt), interruptible():
            run_blocking(job())
        events.append("interrupted")

    asyncio.run(cell())
    assert events == ["saved", "interrupted"]


def test_all_jobs_of_a_process_share_one_event_loop():
    async def loop():
        return asyncio.get_running_loop()

    async def as_in_a_notebook():
        return run_blocking(loop())

    assert run_blocking(loop()) is run_blocking(loop()) is asyncio.run(as_in_a_notebook())


def test_a_library_call_leaves_the_process_as_it_found_it(small):
    def state():
        bars = transformers.logging.is_progress_bar_enabled()
        return (
            dict(os.environ),
            list(sys.path),
            bars,
            torch.get_num_threads(),
            gc.get_threshold(),
            csv.field_size_limit(),
        )

    transformers.logging.enable_progress_bar()
    before = state()
    abbel_cli.train("example-search", **small)
    assert state() == before
