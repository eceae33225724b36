"""`abbel train` and `abbel eval` through real vLLM. Run as a script, this file is `abbel` with one sync skipped."""

import json
import sys

import pytest

from abbel_cli.cli import main
from abbel_cli.learner.hybrid_engine import HybridEngine
from abbel_cli.runs.folder import Run
from abbel_cli.training import loop
from tests.support.vllm_process import needs_vllm, run_python

pytestmark = needs_vllm
ROUNDING = 1e-3


@pytest.mark.parametrize("rank", [0, 4])
def test_the_sampler_follows_the_learner_and_a_skipped_sync_shows(abbel, toy_recipe, tmp_path, rank):
    """Step 1 is trained elsewhere, so that vLLM starts by resuming."""
    train = ["train", toy_recipe, "--out", tmp_path / "run", "--lora-rank", rank, "--lr", 0.02, "--temperature", 0.6]
    assert abbel(*train, "--steps", 1).code == 0
    run_python(__file__, *train, "--steps", 5, "--engine", "vllm")
    gaps = [line["logprob_gap"] for line in Run(tmp_path / "run").metrics()]
    assert max(*gaps[:3], gaps[4]) < ROUNDING < 30 * ROUNDING < gaps[3], gaps

    evaluate = ["eval", "--ckpts", tmp_path / "run", "--trust-code", "--temperature", 0, "--json"]
    on_vllm = json.loads(run_python("-m", "abbel_cli", *evaluate, "--engine", "vllm", "--out", tmp_path / "vllm"))
    assert [row["step"] for row in on_vllm] == [0, 1, 5]
    assert on_vllm == abbel(*evaluate, "--engine", "embedded", "--out", tmp_path / "embedded").json
    assert replies(tmp_path / "vllm") == replies(tmp_path / "embedded")


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 8])
def test_on_a_gpu_the_sampler_follows_the_learner_through_sleep(toy_recipe, tmp_path, rank):
    """Memory is really given up."""
    sleepy = "from abbel_cli.models.memory_plan import MemoryPlan; MemoryPlan.must_sleep = lambda _: True"
    sleepy += "; import abbel_cli.__main__"
    flags = ["--engine", "vllm", "--precision", "bf16", "--lora-rank", rank, "--lr", 0.02, "--steps", 4]
    run_python("-c", sleepy, "train", toy_recipe, *flags, "--out", tmp_path / "run")
    assert max(line["logprob_gap"] for line in Run(tmp_path / "run").metrics()) < 0.05


def replies(folder):
    episodes = map(json.loads, (folder / "episodes.jsonl").read_bytes().splitlines())
    return {(episode["step"], episode["index"]): [call["reply"] for call in episode["calls"]] for episode in episodes}


if __name__ == "__main__":
    sync = HybridEngine.sync
    loop.is_rounding = lambda *_: True  # The gap is to be seen, not stopped at.
    HybridEngine.sync = lambda stack: stack.adapter if stack.learner.updates == 3 else sync(stack)
    main(sys.argv[1:])
