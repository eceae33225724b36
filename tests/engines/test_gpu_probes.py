"""What can be shown of the GPU path without a GPU. Run as a script, this file has vLLM validate our options."""

import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from abbel_cli.core.settings import PAPER_SETTINGS, TrainSettings
from abbel_cli.engines.launch import choose_engine, engine_notes
from abbel_cli.engines.vllm import engine_options
from abbel_cli.learner import head, policy, tree_attention
from abbel_cli.learner.gradients import GradientAccumulator
from abbel_cli.learner.packing import chain, pack, shared_prompt
from abbel_cli.models import memory_plan
from abbel_cli.models.defaults import random_model
from abbel_cli.models.machine import GIB, Machine
from abbel_cli.models.source import ModelSource
from abbel_cli.runs.plan import training_memory
from abbel_cli.util.errors import UserError
from tests.support.learning import OBJECTIVE, rows
from tests.support.vllm_process import needs_vllm, run_python


def card(gib, dtype=torch.bfloat16):
    return Machine(torch.device("cuda"), dtype, gib * GIB, "a card")


class OneDevice(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        found = {x.device.type for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(found) < 2 or "copy" in str(op), f"{op} mixes {found}"
        return op(*args, **kwargs or {})


def update_on_meta(source, rank, monkeypatch):
    """Returns the devices of the gradients. The meta device holds no values, so what reads one is replaced."""
    meta, layout = torch.device("meta"), partial(tree_attention.VarlenLayout, kernel=tree_attention._torch_varlen)
    monkeypatch.setattr(policy, "choose_layout", lambda *_: ("varlen", layout))
    monkeypatch.setattr(policy, "carries_state", lambda *_: True)
    monkeypatch.setattr(torch, "Generator", lambda *_: None)
    monkeypatch.setattr(head, "_chunks", lambda targets, rows, _: [(slice(0, rows), slice(0, len(targets.read)))])
    monkeypatch.setitem(memory_plan._HEAD_LOGITS, "meta", 2**28)
    source = ModelSource(source.name, source.folder, random_weights=True)
    model, batch = policy.Policy(source, Machine(meta, torch.bfloat16, GIB, "meta"), rank, True), rows()[:6]
    shared = shared_prompt(batch)
    with OneDevice():
        trees = list(pack(batch, 100, meta, prefix=len(shared)))
        GradientAccumulator(model, OBJECTIVE, 100, 10**6 * (not rank))._add(trees, 1.0, chain(shared, meta))
    return {weight.grad.device.type for weight in model.trainable().values()}


@pytest.mark.parametrize(("architecture", "rank"), [("qwen2", 0), ("windowed", 4), ("qwen3_5_text", 4)])
def test_an_update_mixes_no_devices(tiny, monkeypatch, architecture, rank):
    assert update_on_meta(tiny(architecture), rank, monkeypatch) == {"meta"}


def test_a_tensor_left_on_the_host_would_be_seen(tiny, monkeypatch):
    build = tree_attention.VarlenLayout.__init__

    def mistaken(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.keys = torch.zeros(len(self.keys), dtype=torch.long)

    monkeypatch.setattr(tree_attention.VarlenLayout, "__init__", mistaken)
    with pytest.raises(AssertionError, match="mixes"):
        update_on_meta(tiny("qwen2"), 0, monkeypatch)


@needs_vllm
def test_7b_with_lora_is_planned_within_a_fifth_and_fits_a_24_gb_card():
    found = json.loads(run_python("-m", "benchmarks.memory_plan", "--case", "qwen2.5-7b,23,1,32").splitlines()[-1])
    assert found["fits"] and found["measured"] <= found["planned"] <= min(1.2 * found["measured"], 23)


@needs_vllm
def test_lora_in_fp32_on_a_gpu_takes_the_embedded_engine():
    old = card(16, torch.float32)
    assert [choose_engine("auto", old, rank) for rank in (0, 8)] == ["vllm", "embedded"]
    assert "no fp32" in engine_notes("auto", old, 8)[0] and not engine_notes("auto", card(24), 8)
    with pytest.raises(UserError, match="no fp32"):
        choose_engine("vllm", old, 8)


@needs_vllm
def test_vllm_accepts_our_options_for_a_gpu(tmp_path):
    """A simulator holds half of the card."""
    for found in json.loads(run_python(__file__, tmp_path, VLLM_TARGET_DEVICE="cuda").splitlines()[-1]):
        assert found["async"] and found["graphs"] == "FULL" and found["wanted_gib"] < 40
        assert found["speculation"] == ["suffix", [[1, 128, 4], [129, 256, 0]]]


def validate_on_a_mocked_card(folder):
    kernels = ["_C", "_C_stable_libtorch", "_moe_C", "_moe_C_stable_libtorch", "cumem_allocator"]
    kernels.append("device_allocator.cumem")
    for name in (*kernels, "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"):
        sys.modules[f"vllm.{name}"] = MagicMock()
    from vllm import platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda _, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda _, device_id=0: "H100")
        get_device_total_memory = classmethod(lambda _, device_id=0: 80 * GIB)
        device_count = classmethod(lambda _: 1)

    platforms._current_platform = H100()
    for name in ("scaled_mm_supports_block_fp8", "scaled_mm_supports_fp8", "scaled_mm_supports_fp4"):
        setattr(torch.ops._C, f"cutlass_{name}", lambda *_: False)
    torch.ops._C.cutlass_group_gemm_supported = lambda *_: False
    from vllm.config import CompilationConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    for rank in (32, 0):
        plan = training_memory(random_model("qwen2.5-7b", folder), card(40), TrainSettings(**PAPER_SETTINGS), rank)
        with patch.object(Machine, "capacity", 80 * GIB):
            options = engine_options(plan, 2560, 1, sleeps=not rank, speculates=True)
        options["compilation_config"] = CompilationConfig(**options["compilation_config"])
        config = EngineArgs(**options).create_engine_config(UsageContext.LLM_CLASS)
        yield {
            "async": config.scheduler_config.async_scheduling,
            "graphs": config.compilation_config.cudagraph_mode.name,
            "speculation": [(drafts := config.speculative_config).method, drafts.num_speculative_tokens_per_batch_size],
            "wanted_gib": 80 * config.cache_config.gpu_memory_utilization,
        }


if __name__ == "__main__":
    print(json.dumps(list(validate_on_a_mocked_card(Path(sys.argv[1])))))
