"""The probe must refuse whatever a prefix tree would get wrong, and a job must say when it has."""

import asyncio

import pytest
import torch
from transformers.models.mistral import modeling_mistral

from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.sampler import Request, Sampler
from abbel_cli.learner.policy import Policy
from abbel_cli.models import probe, recurrent
from abbel_cli.models.machine import free_host_memory
from abbel_cli.models.sharing import share_weights
from tests.support.learning import rows
from tests.support.models import cpu, plain_logprobs, stock, write_model


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(probe, "_known", {})


def test_a_long_window_that_only_the_mask_knows_of_is_noticed(tmp_path, monkeypatch):
    source = write_model(tmp_path, "windowed", sliding_window=2048)
    assert not probe.probe(source).failure
    probe._known.clear()
    find = modeling_mistral.ALL_ATTENTION_FUNCTIONS.get_interface

    def without_window(*names):
        return lambda *args, sliding_window, **kwargs: find(*names)(*args, **kwargs)

    monkeypatch.setattr(modeling_mistral.ALL_ATTENTION_FUNCTIONS, "get_interface", without_window)
    assert "changes its logits" in probe.probe(source).failure


def test_a_recurrent_layer_that_is_not_recognised_is_noticed(tiny, monkeypatch):
    monkeypatch.setattr("abbel_cli.models.layers.is_mixer", lambda _: False)
    assert "changes its logits" in probe.probe(tiny("qwen3_5_text")).failure


def test_a_kernel_that_sends_no_gradient_to_its_state_is_not_used(tiny, monkeypatch):
    read = recurrent._Cache.get_recurrent_state
    detached = lambda *args, **kwargs: None if (state := read(*args, **kwargs)) is None else state.detach()  # noqa: E731
    monkeypatch.setattr(recurrent._Cache, "get_recurrent_state", detached)
    policy = Policy(tiny("qwen3_5_text"), cpu(), 4, False)
    assert not policy.probe.failure and not policy.packs and "one call at a time" in policy.notes[0]


def test_the_plain_path_is_announced(abbel, toy_recipe, tiny):
    assert "plain path" in abbel("train", toy_recipe, "--model", tiny("chunked").folder, "--dry-run").err
    assert "plain path" not in abbel("train", toy_recipe, "--dry-run").err


def test_longrope_has_one_set_of_factors_for_a_whole_job(tiny):
    """The stock model takes the long ones in any pass that is long, which a causal mask hides from the start."""
    source, tokens = tiny("longrope"), rows()[0].tokens
    short = plain_logprobs(stock(source.folder), tokens.prompt, tokens.reply)
    long = plain_logprobs(stock(source.folder), tokens.prompt, tokens.reply + [0] * 1024)[: len(tokens.reply)]
    assert long != pytest.approx(short, abs=0.01)
    for context, expected in ((1024, short), (1025, long)):
        sampler = Sampler(EmbeddedBackend(source, cpu(), context=context))
        request = Request(tokens.prompt + tokens.reply, 1, scored=len(tokens.reply))
        assert asyncio.run(sampler.complete(request)).logprobs == pytest.approx(expected, abs=1e-4)
        assert Policy(source, cpu(), 0, False, context=context).logprobs(tokens) == pytest.approx(expected, abs=1e-4)


def test_a_weight_is_shared_only_where_all_of_it_is_equal():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 8, bias=False) for _ in range(3)))
    before = [layer.weight.detach().clone() for layer in model]
    with torch.inference_mode():
        fused = torch.cat(before)
        fused[-1, -1] += 1
    assert share_weights(model, [fused], torch.device("cpu")) == before[2].nbytes
    assert [layer.weight.data_ptr() == fused[8 * n].data_ptr() for n, layer in enumerate(model)] == [True, True, False]
    assert all(torch.equal(layer.weight, weight) for layer, weight in zip(model, before))


def test_a_vision_wrapper_is_saved_with_its_processor(tmp_path):
    source = write_model(tmp_path / "model", "gemma3")
    (source.folder / "preprocessor_config.json").write_text("{}")
    Policy(source, cpu(), 0, False).save(tmp_path / "saved")
    assert (tmp_path / "saved" / "preprocessor_config.json").read_text() == "{}"


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 300\nfile 600\n")
    for limit, is_bound in (("1000", True), ("max", False)):
        (tmp_path / "memory.max").write_text(limit)
        assert (free_host_memory(tmp_path) == 700) == is_bound
