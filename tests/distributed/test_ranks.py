"""Several CPU ranks. Run as a script under torchrun, this file makes updates and saves what they gave."""

import json
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from abbel_cli.distributed.ranks import RankGroup, join_ranks
from abbel_cli.learner.packing import pack, partition
from abbel_cli.learner.sharding import unshard
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.folder import Run
from tests.support.learning import EVERY_CONTROL, assert_close, learner_for, rows
from tests.support.models import cpu, stock
from tests.support.vllm_process import ENVIRONMENT, needs_vllm, run_python

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1"]
SHARED_ENGINE = ["--engine", "vllm", "--gpus", 2, "--tensor-parallel", 2]
CASES = [(name, rank, "fp32") for name in ("llama", "windowed") for rank in (0, 4)] + [
    ("llama", r, "bf16") for r in (0, 4)
]
CASES += [("llama", 0, "fp32", "compiled")]
# Ranks with unequal numbers of micro-batches, a rank with no rows, and no rows at all.
BATCHES = [rows(0), rows(1)[:1], [], rows(2)]


def updates(model, rank, precision, compiled=False, ranks=None):
    ranks = ranks or RankGroup()
    # In bf16, Adam would turn the rounding of a gradient near zero into a whole step.
    options = {"machine": replace(cpu(precision), ranks=ranks), "lr": 1e-3 if precision == "fp32" else 0}
    learner = learner_for(
        ModelSource.find(str(model)), rank, micro_batch=170, stored=160, compile=compiled and ranks.size > 1, **options
    )
    assert bool(learner.policy.compiled) == bool(compiled and ranks.size > 1)
    results = []
    for batch in BATCHES:
        figures = asdict(learner.backward(batch))
        masters = learner.optimizer.masters.items()
        results.append((figures, {name: unshard(master.grad) for name, master in masters if master.grad is not None}))
        learner.update(batch)
    return results


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def on_two_ranks(tiny, tmp_path_factory):
    out, cases = (
        tmp_path_factory.mktemp("ranks") / "results.pt",
        [(str(tiny(name).folder), *rest) for name, *rest in CASES],
    )
    launch = [*TORCHRUN, "--master-port", free_port(), "--nproc-per-node", 2]
    run_python(*launch, __file__, json.dumps(cases), out, TORCHDYNAMO_DISABLE="0")
    return dict(zip(CASES, torch.load(out)))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_one_and_two_ranks_give_the_same_update(tiny, on_two_ranks, case):
    tolerance = 2e-3 if case[2] == "fp32" else 0.08
    for (figures, gradients), (expected, plain) in zip(
        on_two_ranks[case], updates(tiny(case[0]).folder, *case[1:]), strict=True
    ):
        for name in expected.keys() - {"computed_tokens"}:
            assert (figures[name] or 0) == pytest.approx(expected[name] or 0, rel=tolerance, abs=tolerance / 50), name
        if plain:
            assert_close(gradients, plain, tolerance)


def test_ranks_get_about_equal_work():
    batch = [row for seed in range(12) for row in rows(seed)]
    parts = partition(batch, 3)
    sizes = [sum(map(len, pack(part, 10**6, torch.device("cpu")))) for part in parts]
    assert sorted(id(row) for part in parts for row in part) == sorted(map(id, batch)) and max(sizes) < 1.25 * min(
        sizes
    )


def weights(run, step):
    return load_file(next(Path(run, "checkpoints", f"step_{step}").glob("*.safetensors")))


def assert_like(run, other, step):
    assert [line["reward"] for line in Run(Path(run)).metrics()] == [
        line["reward"] for line in Run(Path(other)).metrics()
    ]
    assert max(line["logprob_gap"] for line in Run(Path(run)).metrics()) < 1e-3
    assert_close(weights(run, step), weights(other, step), 5e-3)


@needs_vllm
@pytest.mark.parametrize("rank", [0, 4])
def test_two_ranks_with_real_vllm_train_as_one_does(abbel, toy_recipe, rank):
    train = ["-m", "abbel_cli", "train", toy_recipe, "--engine", "vllm", "--lora-rank", rank, "--steps", 3, "--json"]
    assert json.loads(run_python(*train, "--out", "two", "--gpus", 2))["step"] == 3
    run_python(*train, "--out", "one")
    assert_like("two", "one", 3)


@needs_vllm
@pytest.mark.parametrize("rank", [0, 4])
def test_two_ranks_share_one_tensor_parallel_engine(toy_recipe, tmp_path, rank):
    flags = ["--lora-rank", rank, "--lr", 0.02, "--steps", 3, "--eval-every", 2, "--eval-episodes", 2]
    run_python("-m", "abbel_cli", "train", toy_recipe, *flags, *SHARED_ENGINE, "--out", tmp_path / "run")
    metrics = Run(tmp_path / "run").metrics()
    assert [(line["episodes"], line["logprob_gap"] < 1e-3) for line in metrics] == [(6, True)] * 3


def test_two_ranks_train_with_every_control_as_one_does(abbel, toy_recipe):
    train = ["train", toy_recipe, *EVERY_CONTROL, "--lora-rank", 4, "--lora-alpha", 8, "--steps", 3]
    run_python("-m", "abbel_cli", *train, "--out", "two", "--gpus", 2)
    abbel(*train, "--out", "one")
    assert_like("two", "one", 3)


def test_a_sweep_on_two_ranks_gives_the_same_rows(abbel, toy_recipe):
    abbel("train", toy_recipe, "--out", "run", "--lora-rank", 4)
    sweep = ["eval", "--ckpts", "run", "--trust-code", "--json"]
    assert json.loads(run_python("-m", "abbel_cli", *sweep, "--gpus", 2)) == abbel(*sweep, "--out", "one").json


def start(*args):
    return subprocess.Popen([sys.executable, *map(str, args)], env=ENVIRONMENT, stderr=subprocess.PIPE, text=True)


def two_nodes(*args):
    nodes = [*TORCHRUN, "--master-port", free_port(), "--nnodes", 2, "--nproc-per-node", 1]
    return [start(*nodes, "--node-rank", node, "-m", "abbel_cli", *args) for node in (0, 1)]


def test_two_nodes_warm_start_train_and_save_and_one_rank_continues(abbel, tiny):
    train = [
        "train",
        "demo",
        "--model",
        tiny().folder,
        "--precision",
        "fp32",
        "--warm-start-steps",
        20,
        "--warm-start-lr",
        0.01,
    ]
    train += ["--tasks-per-step", 3, "--kl-coef", 0.01, "--lr", 1e-3, "--eval-every", 2, "--eval-episodes", 3]
    for node in two_nodes(*train, "--out", "spread", "--steps", 2):
        errors = node.communicate(timeout=300)[1]
        assert node.returncode == 0, errors
    model = stock("spread/checkpoints/step_2")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert "from step 2" in abbel(*train, "--out", "spread", "--steps", 4).err
    abbel(*train, "--out", "single", "--steps", 4)
    assert_like("spread", "single", 4)


@pytest.mark.parametrize("launcher", ["gpus", "nodes"])
def test_killing_one_rank_ends_them_all_and_the_run_continues(abbel, toy_recipe, launcher):
    """It begins on one rank, so two also resume what one saved."""
    train = ["train", toy_recipe, "--out", "run", "--save-every", 1]
    abbel(*train, "--steps", 1)
    endless = [*train, "--steps", 10**6]
    launchers = two_nodes(*endless) if launcher == "nodes" else [start("-m", "abbel_cli", *endless, "--gpus", 2)]
    checkpoints = Run(Path("run")).checkpoints
    try:
        while checkpoints.latest < 3:
            assert launchers[0].poll() is None, launchers[0].communicate()[1]
            time.sleep(0.1)
        ranks = [child for parent in launchers for child in psutil.Process(parent.pid).children(recursive=True)]
        ranks[-1].send_signal(signal.SIGKILL)
        errors = [process.communicate(timeout=60)[1] for process in launchers]
    finally:
        for process in launchers:
            process.terminate()
    assert all(process.returncode for process in launchers) and "repeat the command" in errors[0], errors[0]
    assert not [rank for rank in ranks if rank.is_running()]
    last = checkpoints.latest + 1
    assert abbel(*train, "--steps", last).code == 0
    abbel("train", toy_recipe, "--out", "unbroken", "--steps", last)
    assert_like("run", "unbroken", last)


@pytest.mark.parametrize("whom", ["everyone", "one rank"])
def test_a_signal_makes_all_ranks_save_the_last_step(abbel, toy_recipe, whom):
    """A scheduler signals every process, and the launcher then signals its ranks again."""
    train, run = ["train", toy_recipe, "--save-every", 1000], Run(Path("run"))
    launcher = start("-m", "abbel_cli", *train, "--out", "run", "--steps", 1000, "--gpus", 2)
    try:
        while len(run.metrics()) < 2:
            assert launcher.poll() is None, launcher.communicate()[1]
            time.sleep(0.1)
        ranks = psutil.Process(launcher.pid).children(recursive=True)
        for process in [launcher, *ranks] if whom == "everyone" else ranks[-1:]:
            process.send_signal(signal.SIGTERM)
        errors = launcher.communicate(timeout=60)[1]
    finally:
        launcher.terminate()
    assert launcher.returncode == 130 and "Traceback" not in errors and "Error" not in errors, errors
    assert not [rank for rank in ranks if rank.is_running()]
    last = len(run.metrics())
    assert f"from step {last}" in abbel(*train, "--out", "run", "--steps", last + 1).err
    abbel(*train, "--out", "unbroken", "--steps", last + 1)
    assert_like("run", "unbroken", last + 1)


if __name__ == "__main__":
    with join_ranks() as ranks:
        results = [updates(*case, ranks=ranks) for case in json.loads(sys.argv[1])]
        if ranks.is_leader:
            torch.save(results, sys.argv[2])
