import asyncio
import json
import random
from collections import Counter

import pytest
import torch

from abbel_cli.engines.embedded import pages, runners
from abbel_cli.engines.embedded.backend import EmbeddedBackend
from abbel_cli.engines.sampler import Request, SampledTokens, Sampler
from abbel_cli.models import attention
from abbel_cli.util.concurrency import gather
from abbel_cli.util.errors import AbbelError
from tests.support import engine_checks
from tests.support.models import (
    ARCHITECTURES,
    cpu,
    plain_distributions,
    plain_logprobs,
    stock,
    write_adapter,
    write_model,
)


def sampler_for(source, precision="fp32", **options):
    return Sampler(EmbeddedBackend(source, cpu(precision), **options))


def complete(sampler, requests):
    return asyncio.run(gather(sampler.complete(request) for request in requests))


def ragged_requests(count=12):
    rng = random.Random(0)
    shared = rng.choices(range(250), k=150)
    prompts = [
        shared[: rng.choice([1, 64, 70, 150])] + rng.choices(range(250), k=rng.choice([0, 1, 30, 90]))
        for _ in range(count)
    ]
    return [
        Request(prompt, rng.choice([1, 5, 70]), seed, rng.choice([1.0, 0.6])) for seed, prompt in enumerate(prompts)
    ]


def assert_plain(source, requests, results, tolerance=1e-4):
    model = stock(source.folder)
    for request, result in zip(requests, results, strict=True):
        assert len(result.ids) == request.max_tokens
        assert result.logprobs == pytest.approx(
            plain_logprobs(model, request.prompt, result.ids, request.temperature), abs=tolerance
        )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_batched_sampling_matches_the_stock_model(tiny, architecture):
    """The log-probabilities are those of the tempered distribution."""
    sampler, requests = sampler_for(tiny(architecture)), ragged_requests(6 if architecture != "llama" else 16)
    for _ in ("cold", "from cached prefixes"):
        assert_plain(tiny(architecture), requests, complete(sampler, requests))


def test_the_path_for_gpus_a_small_cache_and_split_prompts_match_too(tiny, monkeypatch):
    for module in (pages, attention):
        monkeypatch.setattr(module, "suits_matmul", lambda *_: False)
    monkeypatch.setitem(runners._PROMPT_TOKENS_PER_STEP, "cpu", 37)
    requests = ragged_requests()
    assert_plain(tiny("qwen3"), requests, complete(sampler_for(tiny("qwen3"), cache_tokens=600), requests))


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_bf16_is_within_rounding(tiny, architecture):
    requests = ragged_requests()
    assert_plain(tiny(architecture), requests, complete(sampler_for(tiny(architecture), "bf16"), requests), 0.15)


@pytest.mark.parametrize(("architecture", "precision", "tolerance"), [("qwen3", "fp32", 1e-4), ("qwen2", "bf16", 0.15)])
def test_compiled_sampling_matches_the_stock_model(tiny, architecture, precision, tolerance):
    sampler, requests = sampler_for(tiny(architecture), precision, compile=True), ragged_requests()
    assert sampler.backend._runner.compiled
    with torch.compiler.set_stance("fail_on_recompile"):  # The graphs of the first layer serve them all.
        results = complete(sampler, requests)
    assert_plain(tiny(architecture), requests, results, tolerance)


@pytest.mark.parametrize("check", engine_checks.ALL)
def test_what_the_compiled_engine_must_do(tiny, tmp_path, check):
    check(sampler_for(tiny("qwen3"), compile=True), tiny("qwen3"), tiny("qwen3", 1), tmp_path)


def test_a_reply_depends_on_its_seed_and_not_on_its_neighbours(tiny):
    requests = ragged_requests()
    together = complete(sampler_for(tiny()), requests)
    assert [complete(sampler_for(tiny()), [request])[0].ids for request in requests[:4]] == [
        r.ids for r in together[:4]
    ]
    assert (
        len({tuple(r.ids) for r in complete(sampler_for(tiny()), [Request([1, 2], 8, seed) for seed in range(8)])}) == 8
    )


def test_samples_follow_the_whole_distribution_whatever_the_generation_config_says(tmp_path):
    source = write_model(tmp_path, initializer_range=0.3)
    extreme = {"do_sample": True, "top_k": 1, "top_p": 0.01, "temperature": 0.01, "repetition_penalty": 9.0}
    (tmp_path / "generation_config.json").write_text(json.dumps(extreme))
    counts = Counter(
        r.ids[0] for r in complete(sampler_for(source), [Request([5, 6], 1, seed) for seed in range(3000)])
    )
    expected = plain_distributions(stock(tmp_path), [5, 6], [0])[0].exp().detach()
    assert (torch.tensor([counts[token] / 3000 for token in range(320)]) - expected).abs().max() < 0.025
    assert complete(sampler_for(source), [Request([5, 6], 1, temperature=0)])[0].ids == [expected.argmax()]


@pytest.mark.parametrize(("architecture", "times"), [("llama", 1), ("qwen3_5_text", 2)])
def test_the_instructions_are_not_computed_for_each_call(tiny, architecture, times):
    """A recurrent state is kept where prompts are seen to part, which takes a second prompt."""
    sampler, computed = sampler_for(tiny(architecture)), []
    sampler.backend.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    complete(sampler, [Request([7] * 100 + [n] * 10, 1) for n in range(10, 18)])
    assert sum(computed) == times * 100 + 8 * 10


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_a_groups_replies_are_computed_once_until_they_part(tiny, architecture):
    source, requests = tiny(architecture), [Request([7] * 60, 8 + seed % 3, seed, 0.1) for seed in range(16)]
    sampler, computed = sampler_for(source), []
    sampler.backend.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    results = complete(sampler, requests)
    beginnings = {tuple(result.ids[:n]) for result in results for n in range(1, len(result.ids))}
    assert sum(computed) == 60 + len(beginnings)
    assert 10 < len(beginnings) < sum(len(result.ids) - 1 for result in results)
    assert_plain(source, requests, results, 1e-3)
    alone = sampler_for(source)
    assert [result.ids for result in results] == [complete(alone, [request])[0].ids for request in requests]


def test_a_twin_goes_on_when_the_request_that_it_follows_is_aborted(tiny, monkeypatch):
    monkeypatch.setitem(runners._PROMPT_TOKENS_PER_STEP, "cpu", 16)
    backend, prompt, finished = EmbeddedBackend(tiny(), cpu()), list(range(10, 60)), {}
    for key in range(3):
        backend.add(key, Request([*prompt, key], 1, scored=40))
    backend.step(), backend.step(), backend.abort(0)
    while len(finished) < 2:
        finished |= backend.step()
    for key, result in finished.items():
        expected = plain_logprobs(stock(tiny().folder), prompt[:11], [*prompt[11:], key], 1.0)
        assert result.logprobs == pytest.approx(expected, abs=1e-4)


def test_conversations_that_nearly_fill_the_cache_are_not_computed_again(tiny):
    """Each reply is spelled anew in the next prompt, as it is where a tokenizer merges what was sampled apart."""
    sampler, computed = sampler_for(tiny(), cache_tokens=4 * 1200), []
    sampler.backend.model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    for turn in range(1, 11):
        requests = [Request([n] * (100 * turn - 10) + [9] * 10, 3) for n in range(4)]
        results = complete(sampler, requests)
    assert sum(computed) == 4 * (100 + 9 * 110 + 10 * 2)
    assert_plain(tiny(), requests, results)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text", "chunked"])
@pytest.mark.parametrize("check", engine_checks.ALL)
def test_what_every_local_engine_must_do(tiny, tmp_path, architecture, check):
    source = tiny(architecture)
    check(sampler_for(source), source, tiny(architecture, 1), tmp_path)


def test_a_reply_that_outlives_its_weights_is_not_reused(tiny):
    backend, prompt = sampler_for(tiny()).backend, list(range(90))
    backend.add(0, Request(prompt, 3))
    backend.step()
    backend.load_model(tiny("llama", 1))
    assert [backend.step() for _ in range(2)][-1]
    requests = [Request(prompt, 4)]
    assert_plain(tiny("llama", 1), requests, complete(Sampler(backend), requests))


def test_an_adapter_of_another_model_is_refused(tiny, tmp_path):
    write_adapter(tmp_path, tiny("qwen3").folder)
    with pytest.raises(AbbelError, match="another base model"):
        sampler_for(tiny()).backend.load_adapter("other", tmp_path)


def test_a_helper_and_the_policy_share_a_gpu_by_time(monkeypatch):
    steps = []

    class Timed:
        def __init__(self, cost):
            self.cost = cost

        def add(self, key, request):
            self.left = request.max_tokens

        def step(self):
            steps.append(self.cost)
            self.left -= 1
            return {} if self.left else {0: SampledTokens()}

    monkeypatch.setattr("abbel_cli.engines.sampler.perf_counter", lambda: sum(steps))
    asyncio.run(gather(Sampler(Timed(cost), shares_by_time=True).complete(Request([1], 40)) for cost in (1, 4)))
    assert Counter(steps[:40]) == {1: 32, 4: 8}


def test_a_broken_model_stops_the_job(tiny):
    sampler = sampler_for(tiny())
    sampler.backend.load_weights([("model.norm.weight", torch.full([64], torch.nan))])
    with pytest.raises(AbbelError, match="not finite"):
        complete(sampler, [Request([1], 2)])
