import asyncio
import time
from email.utils import formatdate

import pytest
from aiohttp import web

from abbel_cli.core.engine import Sampling
from abbel_cli.engines.completions import RequestFailure, read_completion
from abbel_cli.engines.endpoint import OPENROUTER_URL, Endpoint
from abbel_cli.engines.http import HttpEngine
from abbel_cli.engines.throttle import Throttle
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError, UserError
from abbel_cli.util.urls import refuse_secrets
from tests.support.provider import PASSING_FAULTS, STALL, completion, error, serving

HELLO = [{"role": "user", "content": "Hello there."}]
OPENAI_URL = "https://api.openai.com/v1"


def ask(server, times=1, **options):
    async def main():
        async with HttpEngine(server.url, "m", **{"backoff_s": 0, **options}) as engine:
            return await asyncio.gather(*(engine.generate(HELLO, Sampling(seed)) for seed in range(times)))

    return asyncio.run(main())[0]


def in_turn(*answers):
    queue = iter(answers)
    return serving(lambda body: next(queue))


@pytest.mark.parametrize("fault", [*PASSING_FAULTS, "timeout"])
def test_a_passing_fault_is_retried_with_the_same_request(fault):
    with in_turn(STALL if fault == "timeout" else PASSING_FAULTS[fault](), "fine") as server:
        assert ask(server, timeout_s=0.5 if fault == "timeout" else 30).reply == "fine"
    assert server.requests[0] == server.requests[1]


@pytest.mark.parametrize(
    ("response", "raised", "words"),
    [
        (lambda: error(400, "m is not a valid model ID"), UserError, "not a valid model"),
        (lambda: error(401), UserError, "check the key"),
        (lambda: error(403), UserError, "HTTP 403"),
        (lambda: error(404), UserError, "model's name"),
        (lambda: error(402), UserError, "out of credit"),
        (lambda: error(200, code=402), UserError, "out of credit"),
        (lambda: error(429, code="insufficient_quota"), UserError, "out of credit"),
        (lambda: web.json_response({"error": {"type": "insufficient_quota"}}, status=429), UserError, "out of credit"),
        (lambda: error(307, Location="/v1/chat/completions"), UserError, "HTTP 307"),
        (lambda: error(429, Retry_After="86400"), AbbelError, "86400 s"),
        (lambda: error(403, "Your input was flagged"), ServiceError, "did not accept a prompt"),
        (lambda: error(400, "This model's maximum context length is 8 tokens"), PromptTooLong, None),
    ],
)
def test_a_final_fault_is_never_retried(response, raised, words):
    with serving(lambda body: response()) as server, pytest.raises(raised, match=words):
        ask(server)
    assert len([body for body in server.requests if "top_k" in body]) == 1 and len(server.requests) <= 2


def test_retries_are_bounded_and_wait_longer_each_time(monkeypatch):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    with serving(lambda body: error(500, "down")) as server, pytest.raises(ServiceError, match=r"6 times.*500: down"):
        ask(server, backoff_s=1)
    assert all(2**n / 2 <= wait <= 2**n for n, wait in zip(range(5), filter(None, waits), strict=True))
    waits.clear()
    with in_turn(error(429, Retry_After="70"), "fine") as server:
        ask(server)
    assert max(waits) == 70


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda: {"retry-after": "3"}, 3),
        (lambda: {"retry-after": "3", "retry-after-ms": "90000"}, 90),
        (lambda: {"retry-after": formatdate(time.time() + 100, usegmt=True)}, pytest.approx(100, abs=10)),
        (lambda: {"retry-after": "soon"}, None),
    ],
)
def test_each_form_of_retry_after_is_read(headers, seconds):
    with pytest.raises(RequestFailure) as fault:
        read_completion(429, headers(), "", HELLO)
    assert fault.value.wait_s == seconds


def test_a_billed_reply_without_content_is_kept_and_not_bought_again():
    spent = completion(None, "length", completion_tokens=99, completion_tokens_details={"reasoning_tokens": 99})
    refused = {"choices": [{"message": {"content": None, "refusal": "I cannot."}, "finish_reason": "stop"}]}
    with in_turn(spent, refused) as server:
        first, second = ask(server), ask(server)
    assert (first.reply, first.cut_off, first.reply_tokens) == ("", True, 99)
    assert (second.reply, second.prompt_tokens, second.cost) == ("I cannot.", 3, None)


def test_reasoning_is_counted_from_usage_and_not_from_its_summary():
    body = completion("12345", completion_tokens=905, completion_tokens_details={"reasoning_tokens": 900})
    details = [{"type": "reasoning.summary", "summary": "Brief."}, {"type": "reasoning.encrypted", "data": "x"}]
    body["choices"][0]["message"] |= {"reasoning": None, "reasoning_details": details}
    unreported = completion("12345", completion_tokens=20)
    unreported["choices"][0]["message"]["reasoning_content"] = "x" * 15
    with in_turn(body, unreported) as server:
        replies = ask(server), ask(server)
    assert [(reply.reply_tokens, reply.reasoning_tokens) for reply in replies] == [(905, 900), (20, 15)]


def test_concurrency_falls_to_what_the_server_takes():
    async def five_at_once(body):
        if server.busy > 5:
            return error(429)
        await asyncio.sleep(0.01)
        return "fine"

    with serving(five_at_once) as server:
        ask(server, times=200)
    # The first wave is refused. Without a throttle, so is each of the forty that follow.
    assert len(server.requests) < 200 + 195 + 100


def test_the_throttle_recovers_and_survives_cancelled_waiters():
    async def main():
        throttle, inside = Throttle(), []

        async def hold():
            async with throttle:
                inside.append(1)
                await asyncio.Event().wait()

        async def admitted():
            inside.clear()
            tasks = [asyncio.create_task(hold()) for _ in range(9)]
            await asyncio.sleep(0)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            return len(inside)

        counts = [await admitted()]
        for change in (throttle.refused, throttle.answered):
            for _ in range(12):
                change()
            counts.append(await admitted())
        return counts

    assert asyncio.run(main()) == [9, 1, 4]


@pytest.fixture
def keys(monkeypatch):
    for name, key in {"OPENROUTER_API_KEY": "router-key", "OPENAI_API_KEY": "openai-key", "MINE": "my-key"}.items():
        monkeypatch.setenv(name, key)


def test_each_provider_gets_its_own_key_and_dialect(keys):
    """No request is made."""
    router, openai = Endpoint.at(OPENROUTER_URL), Endpoint.at(f"{OPENAI_URL}/")
    assert [one.headers["Authorization"] for one in (router, openai)] == ["Bearer router-key", "Bearer openai-key"]
    assert router.options(9, "high") == {"max_tokens": 9, "reasoning": {"effort": "high"}}
    assert openai.options(9, "high") == {"max_completion_tokens": 9, "reasoning_effort": "high"}
    assert router.options(None, None) == {} and "router-key" not in repr(router)
    for other in ("http://openrouter.ai/api/v1", "https://openrouter.ai.example/v1", "https://example/openrouter.ai"):
        assert Endpoint.at(other).headers == {}
    with pytest.raises(UserError, match="goes only to"):
        Endpoint.at(OPENAI_URL, "OPENROUTER_API_KEY")


def test_another_server_gets_only_a_key_named_for_it_and_cannot_echo_it(keys):
    with in_turn("fine", error(401, "my-key is wrong \x1b[2J")) as server:
        ask(server)
        with pytest.raises(UserError, match=r"\[key\] is wrong \[2J"):
            ask(server, key_env="MINE")
    assert server.keys == {None, "Bearer my-key"}


@pytest.mark.parametrize(
    ("url", "key_env", "words"),
    [
        ("localhost:8000", None, "not a URL"),
        ("http://localhost:port/v1", None, "not a URL"),
        ("http://me:hunter2@localhost/v1", None, "password"),
        ("http://me:hunter2/x@localhost/v1", None, "password"),
        ("hunter2@localhost/v1", None, "password"),
        ("http://localhost/v1?api-key=hunter2", None, "password or a key"),
        ("http://localhost/v1?k=hunter2", None, "query"),
        ("http://localhost/v1", "sk-hunter2", "not the key"),
        ("http://localhost/v1", "BROKEN", "line break"),
        (OPENROUTER_URL, None, "OPENROUTER_API_KEY is not set"),
    ],
)
def test_a_bad_address_is_refused_without_repeating_a_secret(url, key_env, words, monkeypatch):
    monkeypatch.delenv("OPENROUTER_API_KEY", raising=False)
    monkeypatch.setenv("BROKEN", "hunter2\nmore")
    with pytest.raises(UserError, match=words) as refusal:
        Endpoint.at(url, key_env)
    assert "hunter2" not in str(refusal.value)


def test_an_environments_own_address_may_have_a_harmless_query():
    assert refuse_secrets({"data_url": "https://example/set@main/rows?raw=true", "other_url": None}) is None
