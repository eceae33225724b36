"""Each long job is killed at random moments, or started twice. Repeating it must give the unbroken result."""

import shutil
import signal
import time
from pathlib import Path

import pytest

from tests.conftest import TOY_ENV
from tests.soak.processes import command, finish
from tests.soak.results import contents
from tests.support.qa import write_corpus, write_questions

OUT = Path("out")
# The kills of the full form. The short form has two of each.
KILLS = {"training": 10, "warm_start": 8, "saving": 10, "sweeping": 10, "preparing": 6, "indexing": 6}


class Jobs:
    """Each method sets up a job's input, and gives its command."""

    def __init__(self, recipe, model):
        self.recipe, self.model = recipe, model

    def training(self):
        keeping = ["--save-every", 3, "--eval-every", 4, "--eval-episodes", 4, "--keep-checkpoints", 2]
        return ["train", self.recipe, "--steps", 12, *keeping, "--out", OUT]

    def warm_start(self):
        flags = ["--model", self.model, "--precision", "fp32", "--lora-rank", 4, "--warm-start-lr", 0.02]
        flags += ["--warm-start-steps", 20, "--steps", 6, "--save-every", 2, "--tasks-per-step", 2, "--kl-coef", 0.01]
        return ["train", "demo", *flags, "--out", OUT]

    def saving(self):
        return ["train", self.recipe, "--steps", 8, "--save-every", 1, "--keep-checkpoints", 3, "--out", OUT]

    def sweeping(self):
        finish("train", self.recipe, "--steps", 3, "--save-every", 1, "--lora-rank", 4, "--out", "run")
        return ["eval", TOY_ENV, "--ckpts", "run", "--episodes", 12, "--concurrency", 4, "--out", OUT]

    def preparing(self):
        return ["prepare-data", "qa", "--from", write_questions(Path("nq.jsonl"), 10_000), "--out", OUT]

    def indexing(self):
        finish("prepare-data", "qa", "--from", write_questions(Path("nq.jsonl")), "--out", "data")
        corpus = write_corpus(Path("corpus.jsonl"), 40_000)
        return ["env", "check", "qa", "--data", "data", "--corpus", corpus, "--index", OUT, "--check-tasks", 1]


def start_afresh():
    for folder in (OUT, Path("cache")):
        shutil.rmtree(folder, ignore_errors=True)


def unbroken(args):
    """The job's result, and how long it takes."""
    finish("--version")
    began = time.monotonic()
    finish(*args)
    return time.monotonic() - began, contents(OUT)


def is_saving():
    try:
        return any(path.suffix == ".partial" for path in (OUT / "checkpoints").iterdir())
    except FileNotFoundError:
        return False


@pytest.mark.parametrize("job", KILLS)
@pytest.mark.parametrize("signals", [[signal.SIGKILL], [signal.SIGINT, signal.SIGTERM]], ids=["kill", "interrupt"])
def test_a_stopped_job_ends_as_an_unbroken_one_does(toy_recipe, tiny, soak, rng, job, signals):
    args = getattr(Jobs(toy_recipe, tiny().folder), job)()
    seconds, expected = unbroken(args)
    left = KILLS[job] if soak else 2
    while left:
        start_afresh()
        for _ in range(min(left, 3)):
            process = command(*args)
            if job == "saving":
                process.wait(rng.uniform(0, seconds / 2))
                process.until(is_saving)
            if (status := process.wait(rng.uniform(0, 0.02 if job == "saving" else seconds))) is None:
                status = process.stop(number := rng.choice(signals))
                assert status in (0, 130, -number), process.output
                left -= status != 0
            else:
                assert status == 0, process.output
            assert not process.survivors()
            assert "Traceback" not in process.output or "abbel_cli/cli.py" not in process.output, process.output
        finish(*args)
        assert contents(OUT) == expected


@pytest.mark.parametrize("job", ["saving", "sweeping", "preparing", "indexing"])
def test_two_commands_on_one_folder(toy_recipe, tiny, soak, rng, job):
    args = getattr(Jobs(toy_recipe, tiny().folder), job)()
    seconds, expected = unbroken(args)
    for delay in [0, *(rng.uniform(0, seconds) for _ in range(3 if soak else 0))]:
        start_afresh()
        first = command(*args)
        time.sleep(delay)
        ended = {process: process.wait() for process in (command(*args), first)}
        assert 0 in ended.values()
        assert all(status == 0 or "Another abbel command" in process.output for process, status in ended.items())
        assert contents(OUT) == expected


def test_two_exports_to_one_folder(toy_recipe):
    finish("train", toy_recipe, "--lora-rank", 4, "--out", "run")
    _, expected = unbroken(args := ["export", "run", "--out", OUT])
    start_afresh()
    assert sorted(process.wait() for process in [command(*args), command(*args)]) == [0, 2]
    assert contents(OUT) == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_saves_the_last_step_and_stops_the_hooks(toy_recipe, number):
    hook = ["--on-checkpoint", "sh -c 'sleep 600 & sleep 600'", "--save-every", 20]
    process = command("train", toy_recipe, "--steps", 1000, *hook, "--out", OUT)
    assert process.until((OUT / "episodes/step_22.jsonl").exists) and len(process.survivors()) > 2
    assert process.stop(number) == 130 and not process.survivors()
    logged = len((OUT / "metrics.jsonl").read_bytes().splitlines())
    assert logged >= 22 and (OUT / f"checkpoints/step_{logged}/optimizer").exists()
