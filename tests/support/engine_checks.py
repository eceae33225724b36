"""What every local engine must do. Each check takes a sampler, its model, another of that shape, and a folder."""

import asyncio

import pytest

from abbel_cli.engines.sampler import Request
from abbel_cli.util.concurrency import gather
from tests.support.models import plain_logprobs, stock, write_adapter

PROMPT = list(range(100))


def gap(sampler, model, adapter=None, temperature=1.0):
    result = asyncio.run(sampler.complete(Request(PROMPT, 6, 1, temperature, adapter=adapter)))
    return max(
        abs(a - b) for a, b in zip(result.logprobs, plain_logprobs(model, PROMPT, result.ids, temperature), strict=True)
    )


def a_short_episodes_second_call_starts_before_a_long_reply_ends(sampler, source, other, folder):
    events = []

    async def episode(name, lengths):
        for number, length in enumerate(lengths):
            await sampler.complete(Request([len(name), number], length))
            events.append(f"{name} {number}")

    asyncio.run(gather([episode("long", [40]), episode("short", [2, 2, 2])]))
    assert events == ["short 0", "short 1", "short 2", "long 0"]


def a_reply_ends_with_its_stop_token_and_never_gains_one(sampler, source, other, folder):
    free = asyncio.run(sampler.complete(Request(PROMPT, 9, 3))).ids
    stopped = asyncio.run(sampler.complete(Request(PROMPT, 9, 3, stop_ids=frozenset({free[4]})))).ids
    assert len(free) == 9 and stopped == free[: free.index(free[4]) + 1]


def temperature_is_in_the_logprobs(sampler, source, other, folder):
    assert gap(sampler, stock(source.folder), temperature=0.6) < 1e-3


def new_weights_leave_nothing_of_the_old_in_the_cache(sampler, source, other, folder):
    assert gap(sampler, stock(source.folder)) < 1e-3
    sampler.backend.sleep()
    sampler.backend.wake()
    sampler.backend.load_weights((name, weight.detach()) for name, weight in stock(other.folder).named_parameters())
    sampler.backend.sleep()
    sampler.backend.wake()
    assert gap(sampler, stock(other.folder)) < 1e-3 < 0.1 < gap(sampler, stock(source.folder))
    sampler.backend.load_model(source)
    assert gap(sampler, stock(source.folder)) < 1e-3


def adapters_are_used_and_kept_apart(sampler, source, other, folder):
    """At once, and when one takes another's name and folder."""
    models = {name: write_adapter(folder / name, source.folder, seed) for seed, name in enumerate("ab")}
    for name in models:
        sampler.backend.load_adapter(name, folder / name)
    models[None] = stock(source.folder)
    results = asyncio.run(gather(sampler.complete(Request(PROMPT, 6, 1, adapter=name)) for name in models))
    for model, result in zip(models.values(), results):
        assert result.logprobs == pytest.approx(plain_logprobs(model, PROMPT, result.ids), abs=1e-3)
    assert gap(sampler, models[None], "a") > 0.05
    sampler.backend.drop_adapter("a")
    replaced = write_adapter(folder / "a", source.folder, seed=5)
    sampler.backend.load_adapter("a", folder / "a")
    assert gap(sampler, replaced, "a") < 1e-3


def fixed_tokens_are_scored_whatever_is_cached(sampler, source, other, folder):
    for _ in range(2):
        for scored in (1, 40, 99):
            result = asyncio.run(sampler.complete(Request(PROMPT, 1, scored=scored)))
            expected = plain_logprobs(stock(source.folder), PROMPT[:-scored], PROMPT[-scored:])
            assert result.logprobs == pytest.approx(expected, abs=1e-3)


def a_cancelled_call_leaves_the_engine_working(sampler, source, other, folder):
    async def cancel_one():
        long = asyncio.ensure_future(sampler.complete(Request(PROMPT, 300)))
        await sampler.complete(Request([1], 3))
        long.cancel()
        await asyncio.gather(long, return_exceptions=True)

    asyncio.run(cancel_one())
    assert sampler.backend.step() == {} and gap(sampler, stock(source.folder)) < 1e-3


ALL = [
    a_short_episodes_second_call_starts_before_a_long_reply_ends,
    a_reply_ends_with_its_stop_token_and_never_gains_one,
    temperature_is_in_the_logprobs,
    new_weights_leave_nothing_of_the_old_in_the_cache,
    adapters_are_used_and_kept_apart,
    fixed_tokens_are_scored_whatever_is_cached,
    a_cancelled_call_leaves_the_engine_working,
]
