"""Real vLLM. Run as a script, this file plays the checks; as tests, it reads how they went."""

import json
import sys
import traceback
from pathlib import Path

import pytest

from abbel_cli.engines.launch import open_sampler
from abbel_cli.models.machine import Machine
from abbel_cli.models.memory_plan import MemoryPlan
from tests.support import engine_checks
from tests.support.models import write_model
from tests.support.vllm_family import assert_follows, through_vllm
from tests.support.vllm_process import needs_vllm, run_python

pytestmark = needs_vllm


def keep_async_scheduler():
    """It is the default on a GPU, and the CPU platform turns it off. The tests of whole runs have the other."""
    from vllm.platforms.cpu import CpuPlatform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    configure = CpuPlatform.check_and_update_config

    def keeping(_, config):
        configure(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = classmethod(keeping)


def play_checks(folder):
    source, other = (write_model(folder / str(seed), "qwen2", seed) for seed in (0, 1))
    # None of this may reach the samples.
    (source.folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "repetition_penalty": 9.0}')
    outcomes = {}
    keep_async_scheduler()
    with open_sampler(
        "vllm", MemoryPlan(source, Machine.detect("fp32"), lora_rank=4), 512, adapters=2, sleeps=True
    ) as sampler:
        outcomes["scheduler"] = type(sampler.backend._engine.engine_core.engine_core.scheduler).__name__
        for check in engine_checks.ALL:
            try:
                outcomes[check.__name__] = check(sampler, source, other, folder) or "passed"
            except Exception:
                outcomes[check.__name__] = traceback.format_exc()
    return outcomes


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return json.loads(run_python(__file__, tmp_path_factory.mktemp("vllm")).splitlines()[-1])


@pytest.mark.parametrize("check", [check.__name__ for check in engine_checks.ALL])
def test_what_every_local_engine_must_do(outcomes, check):
    assert outcomes[check] == "passed", outcomes[check]


def test_those_checks_ran_under_the_async_scheduler(outcomes):
    assert outcomes["scheduler"] == "AsyncScheduler"


def test_fused_projections_and_experts_sync_and_frozen_weights_are_one_copy(tmp_path):
    for found in through_vllm(tmp_path, "phi3:4", "qwen3_moe:0"):
        assert_follows(found)


if __name__ == "__main__":
    print(json.dumps(play_checks(Path(sys.argv[1]))))
