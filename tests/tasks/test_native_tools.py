import json
from typing import Annotated

import pytest

import abbel_cli
from abbel_cli import Episode, Reply, ToolEnvironment, UserError
from abbel_cli.core.components import COMPONENTS
from abbel_cli.core.episode_files import episode_line
from abbel_cli.core.messages import ToolCall
from abbel_cli.tasks.tools.tool import EpisodeState, Tool
from tests.support.provider import completion, serving
from tests.support.scripted import CharacterCounter, ScriptedEngine, play, seen
from tests.tasks.test_tools import ROWS, add, environment, search


class NativeCounter(CharacterCounter):
    takes_tools = True


class NativeEngine(ScriptedEngine):
    """A script's entry may also be a list of (name, arguments). A call without tools, or for notes, gets a belief."""

    counter = NativeCounter()

    async def generate(self, messages, sampling):
        if "Write your notes" in messages[-1]["content"]:
            return Reply(reply="NOTED", prompt_tokens=1, reply_tokens=1)
        said = self.script(messages, sampling)
        if isinstance(said, list):
            calls = tuple(ToolCall(f"id{n}", name, json.dumps(values)) for n, (name, values) in enumerate(said))
            return Reply(reply="<memory>m</memory>", tool_calls=calls, prompt_tokens=1, reply_tokens=1)
        return said if isinstance(said, Reply) else Reply(reply=said, prompt_tokens=1, reply_tokens=1)


def tally(amount: Annotated[int, "How much."], kept: EpisodeState, state: str = "OH") -> int:
    """Adds up.

    Args:
        state: Where, in
            two letters.
    """
    kept["sum"] = kept.get("sum", 0) + amount
    return kept["sum"]


TWO_CALLS = [("tally", {"amount": 20}), ("tally", {"amount": 3})]


@pytest.mark.parametrize("mode", COMPONENTS["mode"])
def test_every_mode_offers_the_tools_runs_all_calls_and_takes_a_plain_reply_as_the_answer(mode):
    env = environment([tally], [abbel_cli.exact_match_reward, lambda attempt: attempt.state["sum"]])
    for _ in range(2):
        episode = play(NativeEngine([TWO_CALLS, "<memory>m</memory> NYC"]), env, mode=mode)
        assert episode.reward == 24 and episode.turns[0].observation == "20\n23"
    first, last = (call.messages for call in episode.calls if call.kind == "action")
    assert first[0]["tools"] == last[0]["tools"] == [Tool(tally).schema] and "<tally>" not in seen(first + last)
    results = [(m["tool_call_id"], m["content"]) for m in last if m["role"] == "tool"]
    assert results == ([] if mode == "abbel" else [("id0", "20"), ("id1", "23")])
    assert ("NOTED" in seen(last)) == (mode in ("abbel", "full-beliefs", "both"))
    assert Episode.model_validate_json(episode_line(episode)).calls == episode.calls


@pytest.mark.parametrize(("mode", "flag"), [("window", {"keep_turns": 1}), ("mask", {"keep_observations": 1})])
def test_a_call_is_never_parted_from_its_result(mode, flag):
    last = play(NativeEngine([TWO_CALLS] * 3 + ["NYC"]), environment([tally]), mode=mode, **flag).calls[-1].messages
    called = [call["id"] for m in last for call in m.get("tool_calls", [])]
    results = [m for m in last if m["role"] == "tool"]
    assert called == [m["tool_call_id"] for m in results] and len(called) == (2 if mode == "window" else 6)
    assert [m["content"] for m in results if m["content"].isdigit()] == ["66", "69"]


def test_mistakes_are_told_to_the_model_and_tags_are_understood():
    broken = Reply(reply="<tool_call>{", malformed_call=True, prompt_tokens=1, reply_tokens=1)
    cut = Reply(reply="NYC", cut_off=True, prompt_tokens=1, reply_tokens=1)
    script = [[("nope", {}), ("add", {"a": "x"})], broken, cut, "<add>2</add>", "<answer>NYC</answer>"]
    episode = play(NativeEngine(script), environment([add]), mode="full")
    assert [turn.valid for turn in episode.turns] == [False, False, False, True, True] and episode.success
    assert "no tool nope" in episode.turns[0].observation and "Error in a" in episode.turns[0].observation


def test_the_format_can_be_chosen():
    tagged = play(NativeEngine(["<answer>NYC</answer>"]), environment([search]), tool_format="tags")
    assert tagged.calls[0].messages == play(["<answer>NYC</answer>"], environment([search])).calls[0].messages
    with pytest.raises(UserError, match="--tool-format tags"):
        play(["NYC"], environment([search]), tool_format="native")


def test_a_schema_comes_from_the_signature_and_the_docstring():
    amount = {"type": "integer", "description": "How much."}
    state = {"type": "string", "default": "OH", "description": "Where, in two letters."}
    parameters = {"type": "object", "properties": {"amount": amount, "state": state}, "required": ["amount"]}
    assert Tool(tally).schema["function"] == {"name": "tally", "description": "Adds up.", "parameters": parameters}


def test_a_server_is_sent_tools_and_template_arguments(tmp_path):
    class Mine(ToolEnvironment):
        tools, rows = [tally], lambda self, split: ROWS

    def answer(body):
        reply = completion("NYC" if body["messages"][-1]["role"] == "tool" else None)
        if not reply["choices"][0]["message"]["content"]:
            reply["choices"][0]["message"]["tool_calls"] = [ToolCall("c7", "tally", '{"amount": 5}').in_message()]
        return reply

    with serving(answer) as server:
        episode = abbel_cli.play(Mine, model="m", base_url=server.url, mode="full", thinking=False)
    body = server.requests[-1]
    assert episode.success and body["messages"][-1] == {"role": "tool", "tool_call_id": "c7", "content": "5"}
    assert body["tools"] == [Tool(tally).schema] and body["messages"][0].keys() == {"role", "content"}
    assert body["chat_template_kwargs"]["enable_thinking"] is False


@pytest.mark.parametrize("answer", [{"solution": "4"}, {"reward_model": {"ground_truth": "4"}}])
def test_datasets_of_chat_messages(tmp_path, answer):
    def games(*messages):
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": messages, **answer}))
        env = ToolEnvironment(ToolEnvironment.Settings(data=str(tmp_path / "rows.jsonl"), test_share=1))
        return [env.start(task, None) for task in env.tasks("test")]

    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2+2?"}]
    [game] = games(*chat)
    assert (game.instructions, game.task, game.aliases) == ("Be brief.", "2+2?", ["4"])
    with pytest.raises(UserError, match="leave out the reply"):
        games(*chat, {"role": "assistant", "content": "4"})
