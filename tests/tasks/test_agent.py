import asyncio
import json
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import pytest

import abbel_cli
from abbel_cli import AgentEnvironment, PromptTooLong, Score
from abbel_cli.core.components import COMPONENTS
from abbel_cli.core.messages import assistant, split_fields, user
from tests.serving.test_export import ask_each
from tests.serving.test_serve import TOOLS
from tests.support.belief_server import belief_server
from tests.support.scripted import ScriptedEngine, play, seen
from tests.tasks.test_native_tools import NativeEngine


def environment(agent, **settings):
    """`agent` is given a function from a request's messages and fields to its reply, or to its error's code."""

    class Mine(AgentEnvironment):
        def tasks(self, split):
            return [{"split": split}]

        async def run(self, task, base_url):
            async def ask(messages, **fields):
                async with http.post(f"{base_url}/chat/completions", json={"messages": messages, **fields}) as response:
                    body = await response.json()
                return body["error"]["code"] if "error" in body else body["choices"][0]["message"]

            async with aiohttp.ClientSession() as http:
                return await agent(ask)

    return Mine(Mine.Settings(**settings))


@pytest.mark.parametrize("mode", COMPONENTS["mode"])
def test_training_shows_the_model_what_serving_does(mode):
    sent = []

    async def agent(ask):
        messages = [{"role": "system", "content": "Rules."}, user("Find it.")]
        while True:
            sent.append({"messages": list(messages), "tools": TOOLS})
            if "tool_calls" not in (reply := await ask(**sent[-1])):
                return Score(2, True, {"length": len(reply["content"])})
            messages += [reply, {"role": "tool", "tool_call_id": "id0", "content": f"room {len(messages)}"}]

    episode = play(NativeEngine([[("look", {})]] * 2 + ["Found."]), environment(agent), mode=mode)
    assert (episode.end, episode.reward, episode.metrics) == ("finished", 2, {"length": 6})
    assert [turn.observation for turn in episode.turns] == ["room 2", "room 4", ""]
    with belief_server(call.reply for call in episode.calls) as (url, requests):
        asyncio.run(ask_each(None, sent, model="m", base_url=url, mode=mode))
    assert [body["messages"] for body in requests] == [split_fields(call.messages)[0] for call in episode.calls]


def test_a_repeated_request_is_trained_once_and_another_history_has_its_own_context():
    async def agent(ask):
        first, twin = await asyncio.gather(ask([user("Main.")]), ask([user("Main.")]))
        await ask([user("Aside.")], stop="END")
        await ask([user("Main."), first, user("More.")])
        return first == twin == await ask([user("Main.")])

    engine = ScriptedEngine(["one", "two", "notes", "three"])
    episode = play(engine, environment(agent))
    assert episode.reward == 1 and [call.kind for call in episode.calls] == ["action", "action", "belief", "action"]
    assert ["Aside." in seen(call.messages) for call in episode.calls] == [False, True, False, False]
    assert [sampling.stop for _, sampling in engine.calls] == [(), ("END",), (), ()]


def test_an_agent_may_begin_with_a_history_and_compact_after_an_overflow():
    async def agent(ask):
        assert await ask([user("Long."), assistant("a"), user("b")]) == "context_length_exceeded"
        return (await ask([user("Short.")]))["content"] == "fits"

    assert play(["notes", PromptTooLong(), "fits"], environment(agent)).success


def test_limits_end_the_episode_and_the_agent_may_still_score():
    async def endless(ask, spare=None):
        for n in range(9):
            if isinstance(code := await ask([user(str(n))]), str):
                return spare or 1 / 0 or code

    ended = play(["a", "b"], environment(endless, max_turns=2, unfinished_reward=-1))
    assert (ended.end, ended.reward, ended.error) == ("out_of_turns", -1, None)
    assert play(["a", "b"], environment(lambda ask: endless(ask, 0.5), max_turns=2)).reward == 0.5
    assert play([PromptTooLong()], environment(endless)).end == "overflow"


def test_a_crash_a_hang_or_a_wrong_result_is_a_fault_with_its_cause():
    def after_a_call(then, **settings):
        async def agent(ask):
            await ask([user("Go.")])
            return await then()

        episode = play(["a"], environment(agent, **settings))
        assert episode.end == "fault"
        return episode.error

    assert "ZeroDivisionError" in after_a_call(lambda: 1 / 0)
    assert "--agent-timeout" in after_a_call(asyncio.Event().wait, agent_timeout=0.5)
    assert "return a number" in after_a_call(lambda: asyncio.sleep(0))
    assert "`base_url`" in play([], environment(lambda ask: asyncio.sleep(0, 1))).error


class Blocking(AgentEnvironment):
    def tasks(self, split):
        return [{"word": word} for word in ("a", "b")]

    def run(self, task, base_url):
        messages = [user(task["word"])]
        for _ in range(2):
            body = json.dumps({"messages": messages, "temperature": 0}).encode()
            with urlopen(f"{base_url}/chat/completions", body) as response:
                messages += [json.load(response)["choices"][0]["message"], user("Again.")]
        return sum(map(ord, seen(messages))) % 7


def test_a_blocking_agent_is_trained_and_evaluated_with_a_local_model(tiny, tmp_path, capsys):
    model = {"model": tiny().folder, "precision": "fp32", "engine": "embedded", "max_reply_tokens": 6, "mode": "window"}
    last = abbel_cli.train(Blocking, out=tmp_path / "run", steps=1, tasks_per_step=2, group_size=3, **model)
    assert (
        last["grad_norm"] > 0 and last["logprob_gap"] < 1e-4 and capsys.readouterr().err.count("sets temperature") == 1
    )
    rows = abbel_cli.evaluate(Blocking, ckpts=tmp_path / "run", episodes=2)
    assert [row["end_finished"] for row in rows] == [1, 1] and json.loads(Path(tmp_path, "run/agent.json").read_text())[
        "native"
    ]
