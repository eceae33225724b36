"""Many families against the plain twin, in the learner and the engines. The default suite has one of each kind."""

import pytest

from tests.engines.test_embedded import assert_plain, complete, ragged_requests, sampler_for
from tests.learner.test_learner import plain_update
from tests.support.learning import assert_close, gradients, learner_for, rows
from tests.support.models import ARCHITECTURES, MORE_ARCHITECTURES, PLAIN
from tests.support.vllm_family import assert_follows, through_vllm
from tests.support.vllm_process import needs_vllm

FAMILIES = [name for name in ARCHITECTURES | MORE_ARCHITECTURES if name not in PLAIN]
ON_VLLM = ["llama", "phi3", "granitemoehybrid", "smollm3", "gemma3", "gpt_oss", "qwen3_moe", "qwen3_5"]


@pytest.fixture(autouse=True)
def only_in_a_soak(soak):
    if not soak:
        pytest.skip("run `make soak`")


@pytest.mark.parametrize(("rank", "micro_batch", "stored"), [(0, 4096, 0), (4, 60, 10**6)])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients(tiny, tmp_path, family, rank, micro_batch, stored):
    """With all weights, activations are recomputed. With LoRA, a prefix is shared between micro-batches."""
    learner, batch = (
        learner_for(tiny(family), rank, micro_batch=micro_batch, stored=stored),
        rows()[: 6 if rank else None],
    )
    update = learner.backward(batch)
    loss, expected = plain_update(learner, tiny(family), tmp_path, batch=batch)
    assert learner.policy.packs, learner.policy.probe.failure
    assert update.loss == pytest.approx(loss, abs=1e-5)
    assert_close(gradients(learner), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_sampling(tiny, family):
    sampler, requests = sampler_for(tiny(family)), ragged_requests(6)
    for _ in ("cold", "from cached prefixes"):
        assert_plain(tiny(family), requests, complete(sampler, requests))


@needs_vllm
@pytest.mark.parametrize("family", ON_VLLM)
def test_through_vllm(tmp_path, family):
    if family in ("gemma3", "qwen3_5"):
        pytest.importorskip("torchvision")
    for found in through_vllm(tmp_path, f"{family}:0", f"{family}:4"):
        assert_follows(found)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2", "gpt_oss"])
def test_compiled_layers(tiny, tmp_path, family):
    """A family whose layers do not compile must say so, and be right all the same."""
    learner, batch = learner_for(tiny(family), 4, micro_batch=60, compile=True), rows()[:6]
    learner.backward(batch)
    assert_close(gradients(learner), plain_update(learner, tiny(family), tmp_path, batch=batch)[1])
    sampler, requests = sampler_for(tiny(family), compile=True), ragged_requests(6)
    assert_plain(tiny(family), requests, complete(sampler, requests))
    assert family == "gpt_oss" or not learner.policy.notes + sampler.backend.notes
    assert learner.policy.compiled != bool(learner.policy.notes)
