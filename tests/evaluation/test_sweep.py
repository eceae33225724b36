import json
import shutil
import subprocess
import sys
import time
from math import sqrt
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from peft import PeftModel

from abbel_cli import Clients, Episode
from abbel_cli.core.metrics import EpisodeResult, summarize
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.evaluation.store import EvalStore
from abbel_cli.models.adapters import add_lora, save_merged
from abbel_cli.tasks.lock import ComboLock
from abbel_cli.training.rollouts import Validation
from tests.conftest import TOY_ENV
from tests.support.models import stock, write_adapter, write_model


@pytest.fixture
def trained(abbel, toy_recipe):
    def train(out="run", *flags):
        assert abbel("train", toy_recipe, "--out", out, "--save-every", 1, "--lr", 0.02, *flags).code == 0
        return Path(out)

    return train


@pytest.fixture
def sweep(abbel):
    return lambda *flags: abbel("eval", "--trust-code", "--json", *flags)


def episodes(folder, step=...):
    stored = map(json.loads, Path(folder, "episodes.jsonl").read_bytes().splitlines())
    return sorted((e for e in stored if step in (..., e["step"])), key=lambda e: (e["step"] or 0, e["index"]))


@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_in_a_sweep_equals_that_checkpoint_alone(trained, sweep, monkeypatch, rank):
    trained("run", "--lora-rank", rank, "--steps", 3)
    loads, load = [], EmbeddedBackend.__init__
    monkeypatch.setattr(EmbeddedBackend, "__init__", lambda *args: loads.append(1) or load(*args))
    rows = sweep("--ckpts", "run").json
    assert [row["step"] for row in rows] == [0, 1, 2, 3] and len(loads) == 1
    assert rows == json.loads(Path("run/eval/test/summary.json").read_text())
    assert sweep("--ckpts", "run/checkpoints/step_2", "--out", "alone").json == rows[2:3]
    assert episodes("alone") == episodes("run/eval/test", 2)
    as_model = sweep("--model", "run/checkpoints/step_2", "--out", "model").json[0]
    assert (as_model["step"], as_model["reward"]) == (None, rows[2]["reward"])
    assert [e["calls"] for e in episodes("alone")] != [e["calls"] for e in episodes("run/eval/test", 0)]


def test_runs_with_different_seeds_and_ranks_get_the_same_tasks(trained, sweep):
    trained("a", "--seed", 1), trained("b", "--seed", 2, "--lora-rank", 4, "--mode", "full")
    rows = sweep("--ckpts", "./a", "./b", "--steps", "0,2", "--out", "both").json
    assert [(row["run"], row["step"], row["mode"]) for row in rows] == [
        ("a", 0, "abbel"),
        ("a", 2, "abbel"),
        ("b", 0, "full"),
        ("b", 2, "full"),
    ]
    assert len({(e["index"], json.dumps(e["task"])) for e in episodes("both")}) == 6
    assert sweep("--ckpts", "b", "--steps", 2).json == rows[3:]


def test_every_figure_follows_from_the_episodes(abbel, tiny):
    flags = ["--model", tiny().folder, "--warm-start-steps", 25, "--warm-start-lr", 0.01, "--steps", 0]
    abbel("train", "demo", *flags, "--out", "run")
    (row,) = abbel("eval", "--ckpts", "run", "--episodes", 20, "--out", "e", "--json").json

    def beliefs(e, name):
        return [turn[name] for turn in e["turns"] if turn["belief"] is not None]

    def peak(e):
        return max(call["prompt_tokens"] + call["reply_tokens"] for call in e["calls"])

    definitions = {
        "reward": lambda e: e["reward"],
        "success": lambda e: e["turns"][-1]["observation"].count(" correct") == 2,
        "regret": lambda e: sum(turn["valid"] for turn in e["turns"]) if e["success"] else 4,
        "turns": lambda e: sum(turn["valid"] for turn in e["turns"]),
        "peak_tokens": peak,
        "peak_working_tokens": lambda e: peak(e) - e["fixed_tokens"],
        "prompt_tokens": lambda e: sum(call["prompt_tokens"] for call in e["calls"]),
        "reply_tokens": lambda e: sum(call["reply_tokens"] for call in e["calls"]),
        "total_tokens": lambda e: sum(call["prompt_tokens"] + call["reply_tokens"] for call in e["calls"]),
        "uncached_tokens": lambda e: sum(
            c["prompt_tokens"] + c["reply_tokens"] - c["cached_tokens"] for c in e["calls"]
        ),
        "invalid_actions": lambda e: fmean(bad) if (bad := [not t["valid"] for t in e["turns"] if t["tag"]]) else None,
        "belief_tokens": lambda e: fmean(beliefs(e, "belief_tokens")) if beliefs(e, "belief") else None,
        "peak_belief_tokens": lambda e: max(beliefs(e, "belief_tokens"), default=None),
        "belief_accuracy": lambda e: fmean(map(bool, known)) if (known := beliefs(e, "belief_correct")) else None,
        "cut_off_replies": lambda e: fmean(call["cut_off"] for call in e["calls"]),
        "parse_failures": lambda e: fmean(not call["parsed"] for call in e["calls"]),
    }
    assert {name.removesuffix("_sem") for name in row if name.endswith("_sem")} <= definitions.keys()
    for name, definition in definitions.items():
        values = [float(value) for value in map(definition, episodes("e")) if value is not None]
        if name != "belief_accuracy" or name in row:
            assert (row[name], row[f"{name}_sem"]) == pytest.approx((fmean(values), stdev(values) / sqrt(len(values))))
    assert (row["episodes"], row["errors"], row["random_success"]) == (20, 0, 0.2) and "belief_tokens" in row


@pytest.mark.parametrize(("readable", "accuracy"), [(1, None), (2, 0.5)])
def test_belief_accuracy_needs_half_of_the_episodes_to_be_readable(readable, accuracy):
    figures = [{"belief_tokens": 9.0} | ({"belief_accuracy": 1.0} if n < readable else {}) for n in range(4)]
    assert (
        summarize(EpisodeResult(b"", "finished", {"reward": 0, **one}) for one in figures).get("belief_accuracy")
        == accuracy
    )


def test_an_interrupted_sweep_continues_and_plays_only_what_is_new(trained, sweep, monkeypatch):
    trained()
    whole, added, add = sweep("--ckpts", "run", "--out", "whole").json, [], EvalStore.add

    def add_until_interrupted(store, episode):
        added.append(episode)
        if len(added) == 9:
            raise KeyboardInterrupt
        add(store, episode)

    monkeypatch.setattr(EvalStore, "add", add_until_interrupted)
    assert sweep("--ckpts", "run").code == 130
    stored = len(episodes("run/eval/test"))
    with Path("run/eval/test/episodes.jsonl").open("a") as log:
        log.write('{"env": "cut sho')
    del added[9:]
    assert sweep("--ckpts", "run").json == whole and len(added) == 9 + 18 - stored
    trained("run", "--steps", 3)
    del added[9:]
    assert sweep("--ckpts", "run").json[:3] == whole and len(added) == 9 + 6
    assert [row["episodes"] for row in sweep("--ckpts", "run", "--episodes", 8).json] == [8] * 4


def test_other_settings_are_refused_in_one_folder_and_get_their_own_by_default(trained, sweep):
    trained()
    sweep("--ckpts", "run", "--out", "e")
    assert sweep("--ckpts", "run", "--out", "e", "--turns", 3).refused("turns")
    assert sweep("--ckpts", "run", "--out", "e", "--episodes", 2).refused("--episodes")
    assert sweep("--ckpts", "run", "--turns", 3).code == 0 and Path("run/eval/test-turns=3/summary.json").exists()
    shutil.rmtree("run")
    trained("run", "--seed", 5)
    assert sweep("--ckpts", "run", "--out", "e").refused("model", "changed")


def test_errors_are_left_out_of_the_means_and_played_again(trained, sweep, monkeypatch):
    trained()
    whole, add = sweep("--ckpts", "run", "--steps", 0, "--out", "whole").json, EvalStore.add

    def fail_two(store, episode):
        add(store, episode.model_copy(update={"end": "error", "reward": None}) if episode.index < 2 else episode)

    with monkeypatch.context() as patch:
        patch.setattr(EvalStore, "add", fail_two)
        (row,) = sweep("--ckpts", "run", "--steps", 0).json
    assert (row["episodes"], row["errors"]) == (6, 2)
    assert row["reward"] == pytest.approx(fmean(e["reward"] for e in episodes("whole")[2:]))
    assert sweep("--ckpts", "run", "--steps", 0).json == whole and len(episodes("run/eval/test")) == 6


def test_bad_checkpoints_are_named_and_the_rest_are_kept(trained, sweep, tiny):
    run = trained("run", "--steps", 4, "--lora-rank", 4) / "checkpoints"
    weights = run / "step_1/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:999])
    shutil.rmtree(run / "step_2")
    write_adapter(run / "step_2", tiny("qwen3").folder)
    shutil.rmtree(run / "step_3")
    write_model(run / "step_3", "qwen2")
    Path("photos").mkdir()
    result = sweep("--ckpts", "run", "--ckpts", "photos", "--steps", "0,1,2,3,4,9")
    assert result.code == 2 and [row["step"] for row in json.loads(result.out)] == [0, 4]
    problems = [line for line in result.err.splitlines() if line.startswith("Error: ")]
    expected = [
        ("photos", "not a run"),
        ("step_1", "half-written"),
        ("step_2", "another base"),
        ("step_3", "another base"),
        ("no step 9",),
    ]
    assert all(word in problem for problem, words in zip(problems, expected, strict=True) for word in words), problems


def test_a_run_that_has_moved_still_opens(abbel, tiny):
    abbel(
        "train",
        "demo",
        "--model",
        tiny().folder,
        "--warm-start-steps",
        1,
        "--steps",
        1,
        "--lora-rank",
        4,
        "--out",
        "run",
    )
    Path("run").rename("moved")
    assert [row["step"] for row in abbel("eval", "--ckpts", "moved", "--episodes", 2, "--json").json] == [0, 1]


def test_a_runs_code_runs_only_when_named_or_trusted(trained, abbel):
    trained("run", "--on-checkpoint", "true")
    assert abbel("eval", "--ckpts", "run").refused("toy_env.py", "--trust-code")
    assert abbel("eval", TOY_ENV, "--ckpts", "run", "--json").json[0]["episodes"] == 6
    recipe = Path("run/recipe.yaml")
    recipe.write_text("env: combolock\non_checkpoint: touch ran")
    assert abbel("train", recipe).refused("on_checkpoint", "--trust-code")


def test_watch_follows_a_run_until_it_ends(toy_recipe, sweep):
    train = ["train", toy_recipe, "--out", "run", "--steps", 3, "--save-every", 1, "--on-checkpoint", "sleep 2"]
    with subprocess.Popen([sys.executable, "-m", "abbel_cli", *map(str, train)]) as training:
        while training.poll() is None and not Path("run/recipe.yaml").exists():
            time.sleep(0.02)
        assert [row["step"] for row in sweep("--ckpts", "run", "--watch").json] == [0, 1, 2, 3]


def test_validation_passes_over_the_tests_tasks():
    env = ComboLock(ComboLock.Settings())
    tested = [env.draw("test", index, 0) for index in range(600)]
    chosen = Validation(env, TrainSettings(eval_episodes=100), tested, Clients()).indices
    assert len(chosen) == 100 and not [index for index in chosen if env.draw("validation", index, 0) in tested]


def test_an_adapter_is_merged_into_layers_that_store_their_weights_transposed(tiny, tmp_path):
    adapted, ids = add_lora(stock((base := tiny("gpt2")).folder), 4, 4), torch.arange(40)[None]
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.1)
    adapted.save_pretrained(tmp_path / "adapter")
    save_merged(base, tmp_path / "adapter", tmp_path / "merged", torch.float32)
    assert torch.allclose(stock(tmp_path / "merged")(ids).logits, adapted(ids).logits, atol=1e-4)


def test_export_merges_the_adapter(trained, abbel, tiny):
    base = tiny().folder
    trained("run", "--lora-rank", 4)
    assert abbel("export", "run", "--out", "merged").code == 0
    adapted, ids = PeftModel.from_pretrained(stock(base), "run/checkpoints/step_2"), torch.arange(40)[None]
    assert torch.allclose(stock("merged")(ids).logits, adapted(ids).logits, atol=1e-4)
    assert not torch.allclose(stock("merged")(ids).logits, stock(base)(ids).logits, atol=1e-2)
    assert abbel("export", "run", "--out", "merged").refused("already exists")


def test_play_shows_the_episode_that_eval_stores(trained, sweep, abbel):
    trained()
    sweep("--ckpts", "run", "--steps", 2)
    result = abbel("play", "run", "--trust-code", "--task", 3, "--json")
    assert Episode(**result.json).calls == Episode(**episodes("run/eval/test")[3]).calls
    assert "action> " in result.err and "\x1b" not in result.err


def test_a_person_can_play(abbel, monkeypatch):
    lines = iter(["[bold]x", "01", "10"])
    monkeypatch.setattr("builtins.input", lambda: next(lines))
    result = abbel("play", "combolock", "--vocab", "01", "--length", 2)
    assert "Invalid guess" in result.out and "Success" in result.out
