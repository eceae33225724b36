import json

import pytest
import torch

from abbel_cli.bench.workload import lock_step
from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.learner.objective import Objective
from abbel_cli.models.defaults import PAPER_MODEL, SHAPES, SMALL_MODEL, default_model, random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.memory_plan import MemoryPlan
from abbel_cli.runs.plan import default_rank, training_memory
from abbel_cli.training.losses import clipped
from benchmarks.upstream import Upstream
from tests.support.learning import learner_for, rows
from tests.support.models import cpu
from tests.support.vllm_process import run_python


@pytest.mark.parametrize("rank", [0, 4])
def test_bench_replays_the_planned_lengths(abbel, tiny, rank):
    result = abbel(
        "bench",
        "--model",
        tiny().folder,
        "--episodes",
        2,
        "--max-attempts",
        1,
        "--lora-rank",
        rank,
        "--no-compile",
        "--json",
    ).json
    calls = [call for episode in lock_step(0, 320, 2, 1) for call in episode.calls]
    assert result["batch_tokens"] == sum(len(call.prompt) + call.reply_tokens for call in calls)
    assert result["computed_tokens"] == result["batch_tokens"] - 200 - 2
    assert {"rollout_s", "update_s", "sync_s", "tokens_per_s", "update_mfu", "peak_memory_gib"} <= result.keys()


def test_compare_ends_with_a_line_of_json(tiny):
    """In a process of its own, since TRL patches transformers."""
    flags = ["--model", tiny().folder, "--engine", "embedded", "--lora-rank", 4, "--episodes", 2, "--max-attempts", 1]
    result = json.loads(run_python("-m", "benchmarks.compare", *flags, "--steps", 1, "--no-compile").splitlines()[-1])
    assert result["upstream_ratio"] == pytest.approx(result["upstream"]["step"]["theirs_s"] / result["abbel"]["step_s"])
    assert result["trl_ratio"] == pytest.approx(result["trl"]["theirs_s"] / result["trl"]["abbel_s"])
    assert result["stale_ratio"] > 0 and result["trl_tools_ratio"] > 0


def test_the_baseline_does_the_same_learning(tiny, tmp_path):
    """On one micro-batch, upstream's mean of means is our mean."""
    baseline = Upstream(MemoryPlan(tiny("qwen2"), cpu()), None, tmp_path)
    ours = learner_for(tiny("qwen2"), objective=Objective(clipped, 0.01, 0.001), lr=1e-6, moved=False)
    baseline.update(rows()[2:4])
    ours.update(rows()[2:4])
    for theirs, mine in zip(baseline.optimizer.state.values(), ours.optimizer.adam.state.values(), strict=True):
        assert torch.allclose(theirs["exp_avg"], mine["exp_avg"], atol=1e-6)


def card(gib):
    return Machine(torch.device("cuda"), torch.bfloat16, gib * GIB, "a card")


@pytest.mark.parametrize(
    ("shape", "gib", "rank", "sleeps"),
    [
        ("qwen2.5-7b", 79, 32, False),
        ("qwen2.5-7b", 23, 32, False),
        ("qwen2.5-1.5b", 79, 0, False),
        ("qwen2.5-7b", 180, 0, True),
    ],
)
def test_defaults_fit_the_card(tmp_path, shape, gib, rank, sleeps):
    source = random_model(shape, tmp_path)
    assert default_rank(source, card(gib), TrainSettings(**PAPER_SETTINGS)) == rank
    budget = training_memory(source, card(gib), TrainSettings(**PAPER_SETTINGS), rank)
    assert budget.fits and budget.must_sleep() == sleeps


def test_the_default_model_suits_the_machine():
    assert [default_model(machine) for machine in (card(79), cpu())] == [PAPER_MODEL, SMALL_MODEL]


def test_doctor(abbel):
    findings = abbel("doctor", "--json").json
    assert (
        findings["packages"]["torch"] == torch.__version__ and "GiB" in findings["memory to train"]["qwen2.5-7b, LoRA"]
    )


@pytest.fixture
def tiny_check(monkeypatch):
    small = {"hidden_size": 72, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 320}
    monkeypatch.setitem(SHAPES, "smollm2-135m", SHAPES["smollm2-135m"] | small | {"initializer_range": 0.1})


def test_doctor_checks_the_training_path(abbel, tiny_check):
    lines = abbel("doctor", "--check", "--json").json["check"]
    stages = ["LoRA: sync", "LoRA: step 2", "LoRA: save and resume", "all weights: sync", "all weights: step 2"]
    assert all(lines[stage].startswith("ok") for stage in stages) and "measured" in lines["LoRA: update's memory"]


def test_doctor_names_the_stage_that_failed_and_goes_on(abbel, tiny_check, monkeypatch):
    monkeypatch.setattr("abbel_cli.learner.optimizer.Optimizer.load", lambda *_: None)
    result = abbel("doctor", "--check", "--json")
    lines = json.loads(result.out)["check"]
    assert result.code == 1 and lines["LoRA: save and resume"].startswith("FAILED")
    assert lines["all weights: step 2"].startswith("ok")
