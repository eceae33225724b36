import asyncio
import json
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import openai
import pytest

from abbel_cli import Progress
from abbel_cli.core.components import COMPONENTS
from abbel_cli.core.messages import ToolCall, characters, turn_messages, user, with_fields
from abbel_cli.engines.chat_server import MAX_REQUEST_BYTES
from abbel_cli.serving import job
from abbel_cli.util.hashing import derive_seed
from tests.support.provider import completion, error, serving
from tests.support.scripted import seen

TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]


def is_belief(body):
    return "Write your notes" in body["messages"][-1]["content"]


def model(body):
    """A belief is a hash of its prompt, so it tells which history it came from."""
    tokens = characters(with_fields(body["messages"], tools=body.get("tools"))) // 4
    if is_belief(body):
        return completion(f"belief-{derive_seed(seen(body['messages'])):020}", prompt_tokens=tokens)
    reply = completion("<think>hm</think>Looking.", prompt_tokens=tokens)
    if "tools" in body:
        reply["choices"][0]["message"]["tool_calls"] = [ToolCall("new", "look", "{}").in_message()]
    return reply


def history(turns, name="room"):
    made = (turn_messages("", [ToolCall(f"c{n}", "look", "{}")], [f"{name} {n:04} " * 9], "") for n in range(turns))
    return [{"role": "system", "content": "Rules."}, user("Find it."), *(one for turn in made for one in turn)]


@pytest.fixture
def upstream():
    with serving(model) as provider:
        yield provider


@asynccontextmanager
async def served(upstream, **flags):
    """Yields a function from a request's fields to its status and body."""
    async with (
        job.serving(None, {"model": "m", "base_url": upstream.url, "port": 0, **flags}, Progress()) as (url, endpoint),
        aiohttp.ClientSession() as http,
    ):

        async def post(messages=None, headers=None, data=None, **fields):
            data = data or json.dumps({"messages": messages, **fields})
            async with http.post(f"{url}/chat/completions", data=data, headers=headers) as response:
                return response.status, await response.json()

        post.url, post.endpoint = url, endpoint
        yield post


def in_loop(test):
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    run.__wrapped__ = test
    return run


@pytest.mark.parametrize("mode", COMPONENTS["mode"])
@in_loop
async def test_prompts_are_bounded_and_a_restart_loses_only_time(upstream, mode):
    async with served(
        upstream, mode=mode, **({"max_prompt_tokens": 400} if mode in ("window", "mask", "summary") else {})
    ) as post:
        figures = [(await post(history(turns), tools=TOOLS))[1]["abbel"] for turns in range(41)]
    last, beliefs = upstream.requests[-1], sum(map(is_belief, upstream.requests))
    assert last["tools"] == TOOLS and (beliefs == 40) == (mode in ("abbel", "full-beliefs", "both"))
    if mode == "full":
        assert last["messages"] == history(40) and figures[-1]["belief_tokens"] == 0
    elif mode not in ("full-beliefs", "both"):
        assert max(one["prompt_tokens"] for one in figures) <= 400 and figures[-1]["saved_tokens"] > 500
    async with served(upstream, mode=mode) as post:
        assert (await post(history(40), tools=TOOLS))[0] == 200
    assert mode in ("window", "mask", "summary") or upstream.requests[-1]["messages"] == last["messages"]


@in_loop
async def test_histories_that_differ_anywhere_share_no_belief(upstream):
    async def prompt(messages, **fields):
        await post(messages, **fields)
        return seen(upstream.requests[-1]["messages"]).partition("belief-")[2]

    async with served(upstream) as post:
        first, branch = await prompt(history(3)), history(3)
        branch[3] = {**branch[3], "content": "elsewhere"}
        others = [await prompt(branch), await prompt([user("Other rules."), *history(3)[1:]]), await prompt(history(4))]
        before = len(upstream.requests)
        assert await prompt(history(3)) == first and len({first, *others}) == 4
        assert len(upstream.requests) == before + 1


@in_loop
async def test_the_cache_is_bounded(upstream):
    async with served(upstream, cache_mb=0.02) as post:
        assert {(await post(history(2, f"name{n}")))[0] for n in range(12)} == {200}
        assert 0 < len(post.endpoint.cache.memories) < 6


@pytest.mark.parametrize("failure", [lambda: error(404), lambda: completion("cut", "length")])
@in_loop
async def test_a_failed_belief_loses_no_turn(upstream, failure):
    async with served(upstream) as post:
        upstream.answer = lambda body: failure() if is_belief(body) else model(body)
        status, body = await post(history(1))
        assert (status, body["abbel"]["failed_beliefs"]) == (200, 1) and "room 0000" in seen(
            upstream.requests[-1]["messages"]
        )
        upstream.answer = model
        await post(history(2))
    belief, action = (seen(body["messages"]) for body in upstream.requests[-2:])
    assert "room 0000" in belief and "room 0001" in belief and "room" not in action


@in_loop
async def test_openais_client_gets_calls_streams_and_models(upstream):
    async with served(upstream, mode="full") as post, openai.AsyncOpenAI(base_url=post.url, api_key="x") as client:
        asked = {"model": "any", "messages": history(1), "tools": TOOLS, "tool_choice": "required", "stop": "END"}
        whole = await client.chat.completions.create(**asked, temperature=0.5)
        assert (upstream.requests[-1]["temperature"], upstream.requests[-1]["tool_choice"]) == (0.5, "required")
        async with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for reply in (whole, streamed):
            [choice] = reply.choices
            assert (choice.message.content, choice.finish_reason) == ("Looking.", "tool_calls")
            assert choice.message.tool_calls[0].function.name == "look" and reply.usage.completion_tokens == 10
        assert [one.id async for one in client.models.list()] == ["m"] and upstream.requests[-1]["stop"] == ["END"]


@in_loop
async def test_bad_requests_get_openais_errors(upstream):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {}}]}
    async with served(upstream) as post:
        answers = [
            *[await post(data=text) for text in ("{", "[]", '{"messages": "hi"}', "[" * 5000)],
            *[await post(messages) for messages in ([], [image], [{"role": "king"}], history(1)[:-1], history(1)[-1:])],
            *[await post(history(0), **field) for field in ({"n": 2}, {"tools": [{}]}, {"temperature": -1})],
        ]
        assert {(status, body["error"]["type"]) for status, body in answers} == {(400, "invalid_request_error")}
        assert (await post([user("x" * MAX_REQUEST_BYTES)]))[0] == 413
        assert (await post(history(0), {"Origin": "http://page.test"}))[0] == 403 and not upstream.requests
        upstream.answer = lambda body: error(400, "This model's maximum context length is 9.")
        assert (await post(history(0)))[1]["error"]["code"] == "context_length_exceeded"


@in_loop
async def test_keys_are_checked_and_never_cross(upstream, monkeypatch):
    monkeypatch.setenv("UP", "up-key")
    monkeypatch.setenv("OWN", "own-key")
    async with served(upstream, api_key_env="UP", key_env="OWN") as post:
        assert (await post(history(0), {"Authorization": "Bearer up-key"}))[0] == 401
        upstream.answer = lambda body: error(401, "up-key is wrong")
        status, body = await post(history(0), {"Authorization": "Bearer own-key"})
    assert status == 502 and "up-key" not in json.dumps(body) and upstream.keys == {"Bearer up-key"}


def test_bad_commands_are_refused(abbel):
    server = ("--model", "m", "--base-url", "http://127.0.0.1:1/v1")
    assert abbel("serve", *server, "--host", "0.0.0.0").refused("--key-env")
    assert abbel("serve", *server, "--keep-turns", 2).refused("no effect")
    assert abbel("serve").refused("RUN") and abbel("serve", ".").refused("agent.json")
    Path("agent.json").write_text(json.dumps({"format": 2, "settings": {"mode": "theirs.py:Mode"}}))
    assert abbel("serve", ".").refused("--trust-code")
