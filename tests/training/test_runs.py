"""`abbel train`, end to end on tiny models."""

import gc
import json
import os
import signal
import threading
import weakref
from functools import partial
from pathlib import Path
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoTokenizer

from abbel_cli.agent.memory import Memory
from abbel_cli.learner import gradients as accumulator
from abbel_cli.learner import hybrid_engine as stack
from abbel_cli.learner.optimizer import Optimizer
from abbel_cli.learner.policy import Policy
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run
from abbel_cli.training import advantages
from abbel_cli.training.rollouts import Rollouts, Validation
from tests.support.models import CHAT_TEMPLATE, plain_logprobs, stock


def metrics(folder):
    return [
        {name: value for name, value in line.items() if not name.endswith("_s")} for line in Run(Path(folder)).metrics()
    ]


def assert_same_run(one, other, step):
    assert metrics(one) == metrics(other) and len(metrics(one)) == step
    assert_same_checkpoint(one, other, step)


def assert_same_checkpoint(one, other, step):
    files = list(Path(one, "checkpoints", f"step_{step}").rglob("*.safetensors"))
    assert len(files) == 2, "the weights and the optimizer's state"
    for file in files:
        mine, theirs = load_file(file), load_file(Path(other, *file.parts[1:]))
        assert mine.keys() == theirs.keys() and all(torch.equal(mine[name], theirs[name]) for name in mine)


@pytest.mark.parametrize(
    ("sign", "options"), [(1, []), (1, ["--lora-rank", 8, "--lr", 0.02]), (1, ["--staleness", 2]), (-1, [])]
)
def test_grpo_raises_the_reward_unless_the_advantage_is_flipped(abbel, toy_recipe, monkeypatch, sign, options):
    group_advantages = advantages.group_advantages
    monkeypatch.setattr(
        advantages, "group_advantages", lambda *args: [sign * value for value in group_advantages(*args)]
    )
    flags = ["--steps", 20, "--tasks-per-step", 4, "--group-size", 8, "--turns", 1, "--max-calls", 1, "--lr", 0.005]
    assert abbel("train", toy_recipe, "--out", "run", *flags, *options).code == 0
    rewards = [line["reward"] for line in metrics("run")]
    assert (fmean(rewards[-3:]) > fmean(rewards[:3]) + 0.15) == (sign == 1), rewards


def test_the_run_folder(abbel, toy_recipe):
    result = abbel("train", toy_recipe, "--out", "a run", "--steps", 3, "--save-every", 2, "--json").json
    run = Run(Path("a run"))
    assert (result["run"], result["step"], run.checkpoints.steps()) == (str(run.path), 3, [2, 3])
    assert [(run.checkpoints.path(step) / OPTIMIZER).exists() for step in (2, 3)] == [False, True]
    first, *_, last = run.metrics()
    promised = "step reward success loss grad_norm kl entropy logprob_gap batch_tokens computed_tokens"
    promised += " rollout_s update_s step_s"
    assert {*promised.split(), "tied_groups", "cut_off_replies", "parse_failures", "end_overflow"} <= first.keys()
    assert first["kl"] == 0 < last["kl"] and last["logprob_gap"] < 1e-4
    episodes = [json.loads(line) for line in run.episode_files()[3].read_bytes().splitlines()]
    assert last["reward"] == pytest.approx(fmean(episode["reward"] for episode in episodes))
    assert last["batch_tokens"] == sum(c["prompt_tokens"] + c["reply_tokens"] for e in episodes for c in e["calls"])
    assert run.info()["format"] == 2 and "torch" in run.info()["packages"] and (run.path / "code/toy_env.py").exists()


@pytest.mark.parametrize(
    "options",
    [
        *([], ["--precision", "bf16"], ["--lora-rank", 4, "--precision", "bf16"], ["--compile"], ["--eval-every", 1]),
        ["--belief-source", "frozen", "--precision", "bf16"],
    ],
)
def test_two_steps_then_two_more_equal_four(abbel, toy_recipe, options):
    """The KL in the metrics shows that the reference stayed the original model."""
    for out, steps in (("straight", 4), ("resumed", 2), ("resumed", 4)):
        assert abbel("train", toy_recipe, "--out", out, "--steps", steps, *options).code == 0
    assert_same_run("straight", "resumed", 4)
    tasks = [
        json.loads(line)["task"]["number"] for f in Run(Path("resumed")).episode_files().values() for line in f.open()
    ]
    assert len(set(tasks)) == 12


def test_a_runs_recipe_repeats_it_and_another_seed_does_not(abbel, toy_recipe):
    abbel("train", toy_recipe, "--out", "first")
    assert abbel("train", "first/recipe.yaml", "--out", "again").refused("--trust-code")
    abbel("train", "first/recipe.yaml", "--out", "again", "--trust-code")
    abbel("train", toy_recipe, "--out", "other", "--seed", 1)
    assert_same_run("first", "again", 2)
    assert metrics("first")[0]["loss"] != metrics("other")[0]["loss"]


def test_a_kill_while_saving_leaves_only_whole_checkpoints(abbel, toy_recipe, monkeypatch):
    train = ["train", toy_recipe, "--steps", 4, "--save-every", 2]
    abbel(*train, "--out", "straight")
    with monkeypatch.context() as patch:
        save = Optimizer.save
        patch.setattr(Optimizer, "save", lambda self, path: 1 / ("step_4" not in str(path)) and save(self, path))
        patch.setattr("abbel_cli.util.files.discard", lambda path: None)  # A killed process cleans nothing up.
        with pytest.raises(ZeroDivisionError):
            abbel(*train, "--out", "killed")
    assert Path("killed/checkpoints/.step_4.partial/model.safetensors").exists()
    assert [
        row["step"]
        for row in abbel("eval", Run(Path("killed")).info()["settings"]["env"], "--ckpts", "killed", "--json").json
    ] == [0, 2]
    abbel(*train, "--out", "killed")
    assert_same_run("straight", "killed", 4)
    assert sorted(path.name for path in Path("killed/checkpoints").iterdir()) == ["step_2", "step_4"]


@pytest.mark.parametrize(
    ("where", "number"),
    [
        ("episode", signal.SIGTERM),
        ("finalizer", signal.SIGTERM),
        ("library", signal.SIGTERM),
        ("rollout", signal.SIGINT),
        ("update", signal.SIGTERM),
        ("optimizer", signal.SIGTERM),
        ("sync", signal.SIGTERM),
        ("log", signal.SIGINT),
    ],
)
def test_an_interruption_saves_the_finished_steps(abbel, toy_recipe, monkeypatch, caplog, where, number):
    train = ["train", toy_recipe, "--steps", 4]
    abbel(*train, "--out", "straight")
    from abbel_cli.engines.embedded.backend import EmbeddedBackend

    owner, name = {
        "episode": (Memory, "record"),
        "finalizer": (Memory, "record"),
        "library": (Memory, "record"),
        "rollout": (EmbeddedBackend, "step"),
        "update": (accumulator.GradientAccumulator, "_loss"),
        "optimizer": (Optimizer, "step"),
        "sync": (stack.HybridEngine, "sync"),
        "log": (Run, "log_step"),
    }[where]
    original, due = getattr(owner, name), [number]

    def interrupted(*args):
        if due and len(metrics("stopped")) == 2 - (where in ("optimizer", "sync", "log")):
            kill = partial(os.kill, os.getpid(), due.pop())
            try:
                weakref.finalize(set(), kill) if where == "finalizer" else kill()
            except KeyboardInterrupt as error:
                raise ValueError("as pydantic does") if where == "library" else error from None
        return original(*args)

    monkeypatch.setattr(owner, name, interrupted)
    assert abbel(*train, "--out", "stopped").code == 130
    gc.collect()
    assert "never retrieved" not in caplog.text
    checkpoints = Run(Path("stopped")).checkpoints
    assert (checkpoints.latest, checkpoints.steps()) == (2, [])
    assert "from step 2" in abbel(*train, "--out", "stopped").err
    assert_same_run("straight", "stopped", 4)
    assert checkpoints.steps(interim=True) == [4]


@pytest.mark.parametrize("step", [2, 4])
def test_a_stop_in_a_validation_loses_only_that(abbel, toy_recipe, monkeypatch, step):
    train = ["train", toy_recipe, "--steps", 4, "--eval-every", 2, "--eval-episodes", 2]
    abbel(*train, "--out", "straight")
    validate = Validation.run

    def interrupted(*args):
        if len(metrics("stopped")) == step - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return validate(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Validation, "run", interrupted)
        assert abbel(*train, "--out", "stopped").code == 130
    assert f"from step {step}" in abbel(*train, "--out", "stopped").err
    assert_same_run("straight", "stopped", 4)
    assert {file.name for file in Path("stopped").iterdir()} == {file.name for file in Path("straight").iterdir()}
    assert Path("stopped/best").readlink() == Path("straight/best").readlink()


def test_a_checkpoint_is_written_while_the_next_step_plays_and_holds_its_own_weights(abbel, toy_recipe, monkeypatch):
    train = ["train", toy_recipe, "--save-every", 1, "--keep-optimizer", "all"]
    abbel(*train, "--out", "short", "--steps", 1)
    save, take, played = Policy.save, Rollouts.take, threading.Event()

    async def taken(self, step):
        episodes = await take(self, step)
        if step == 2:
            threading.Timer(0.5, played.set).start()  # An update that did not wait would come first.
        return episodes

    def late(*args, **kwargs):
        assert played.wait(60)
        save(*args, **kwargs)

    monkeypatch.setattr(Rollouts, "take", taken)
    monkeypatch.setattr(Policy, "save", late)
    assert abbel(*train, "--out", "long", "--steps", 2).code == 0
    assert_same_checkpoint("short", "long", 1)


@pytest.mark.parametrize("rank", [0, 4])
def test_a_skipped_sync_stops_the_run(abbel, toy_recipe, monkeypatch, rank):
    sync = stack.HybridEngine.sync
    monkeypatch.setattr(
        stack.HybridEngine, "sync", lambda self: self.adapter if self.learner.updates == 2 else sync(self)
    )
    result = abbel(
        "train", toy_recipe, "--out", "run", "--steps", 4, "--lora-rank", rank, "--lr", 0.01, "--temperature", 0.6
    )
    assert [line["logprob_gap"] < 1e-3 for line in metrics("run")] == [True, True]
    assert result.code == 1 and "no longer samples from the learner's weights" in result.err


def test_changes_to_finished_work_are_refused_by_name(abbel, toy_recipe, tmp_path):
    data = tmp_path / "data.txt"
    data.write_text("one")
    train = ["train", toy_recipe, "--out", "run", "--data", data]
    abbel(*train)
    before = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    assert abbel(*train, "--lr", 0.5).refused("lr", "0.001", "0.5")
    assert abbel(*train, "--turns", 3).refused("turns")
    assert abbel(*train, "--steps", 1).refused("step 2")
    data.write_text("two")
    assert abbel(*train, "--steps", 3).refused("data.txt", "changed")
    data.write_text("one")
    assert abbel(*train).code == 0
    assert before == {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}


def test_without_out_each_run_gets_a_folder_of_its_own(abbel, toy_recipe):
    assert [Path(abbel("train", toy_recipe, "--steps", 1, "--json").json["run"]).name for _ in range(2)] == [
        "toy",
        "toy-2",
    ]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_warm_start_is_step_zero_and_the_reference(abbel, tiny, rank):
    flags = [
        "--model",
        tiny().folder,
        "--lora-rank",
        rank,
        "--precision",
        "fp32",
        "--warm-start-lr",
        0.01,
        "--kl-coef",
        0.01,
    ]
    assert (
        abbel(
            "train", "demo", *flags, "--warm-start-steps", 12, "--steps", 2, "--tasks-per-step", 2, "--out", "run"
        ).code
        == 0
    )
    assert metrics("run")[0]["kl"] == 0 and metrics("run")[1]["logprob_gap"] < 1e-4
    tokenizer = AutoTokenizer.from_pretrained("run/checkpoints/step_2")
    assert tokenizer.chat_template == CHAT_TEMPLATE
    last = (
        AutoPeftModelForCausalLM.from_pretrained("run/checkpoints/step_2") if rank else stock("run/checkpoints/step_2")
    )
    text = tokenizer.encode("first:0\nsecond:1")
    before, start, after = (
        sum(plain_logprobs(m, text[:1], text[1:]))
        for m in (stock(tiny().folder), stock("run/checkpoints/step_0"), last)
    )
    assert start > before + 5 and after == pytest.approx(start, abs=2)


def test_validation_marks_the_best_and_retention_spares_it(abbel, toy_recipe):
    flags = ["--steps", 5, "--eval-every", 1, "--eval-episodes", 4, "--keep-checkpoints", 1, "--lr", 0.05]
    assert abbel("train", toy_recipe, "--out", "run", *flags).code == 0
    best = max(metrics("run"), key=lambda line: line["val_reward"])["step"]
    assert Path("run/best").resolve().name == f"step_{best}"
    assert Run(Path("run")).checkpoints.steps() == sorted({best, 5})
    abbel("train", toy_recipe, "--out", "plain", "--steps", 5, "--lr", 0.05)
    assert [line["loss"] for line in metrics("plain")] == [line["loss"] for line in metrics("run")]


def test_an_outage_that_persists_stops_the_run(abbel, toy_recipe):
    result = abbel("train", toy_recipe, "--out", "run", "--outage")
    assert result.code == 1 and "the scorer is down" in result.err and metrics("run") == []


def test_overflow_is_counted_and_training_goes_on(abbel, toy_recipe):
    assert abbel("train", toy_recipe, "--out", "run", "--mode", "full", "--max-prompt-tokens", 200).code == 0
    assert [(line["end_overflow"], line["end_parse_failure"]) for line in metrics("run")] == [(1, 0)] * 2
