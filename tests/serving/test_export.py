"""What was trained is what is served."""

import asyncio
import json
import shutil
from pathlib import Path

import aiohttp
import pytest

from abbel_cli import BeliefMemory, Progress, UserError
from abbel_cli.agent.episode import task_prompt
from abbel_cli.agent.spec import AgentSpec
from abbel_cli.core.components import COMPONENTS, build_settings
from abbel_cli.core.messages import assistant, split_fields, turn_messages, user
from abbel_cli.core.settings import TrainSettings
from abbel_cli.runs.folder import Run
from abbel_cli.serving import job
from tests.support.belief_server import belief_server
from tests.support.scripted import FixedLock, act, believe, play
from tests.tasks.test_native_tools import TWO_CALLS, NativeEngine, tally
from tests.tasks.test_tools import ROWS, environment

EXAMPLES = Path(__file__).parents[2] / "recipes" / "examples"


async def ask_each(run, histories, **flags):
    async with job.serving(run, {"port": 0, **flags}, Progress()) as (url, _), aiohttp.ClientSession() as http:
        return [await (await http.post(f"{url}/chat/completions", json=body)).json() for body in histories]


def write_spec(folder, game, **values):
    settings = build_settings(TrainSettings, **values)
    prompt = task_prompt(game, settings, NativeEngine.counter)
    AgentSpec.of(settings.model_dump(mode="json"), prompt, game.grammar).write(folder)


@pytest.mark.parametrize("mode", COMPONENTS["mode"])
def test_a_memory_from_a_run_sees_what_training_saw_and_can_be_restored(tmp_path, mode):
    env, values = environment([tally], max_turns=4), {"mode": mode}
    values |= {"keep_turns": 1} if mode == "window" else {}
    episode = play(NativeEngine([TWO_CALLS] * 3 + ["NYC"]), env, **values)
    write_spec(tmp_path, game := env.start(ROWS[0], None), **values)
    acting, believing = ([call for call in episode.calls if call.kind == kind] for kind in ("action", "belief"))
    with belief_server(call.reply for call in believing) as (url, requests):
        memory = BeliefMemory.from_run(tmp_path, url, "m", task=episode.task["question"])
        shown = [memory.messages()]
        for call, turn, hint in zip(acting, episode.turns, ["", "", game.answer_hint()]):
            saved, memory = memory.save(), BeliefMemory.from_run(tmp_path, url, "m", task=episode.task["question"])
            memory.restore(saved)
            shown.append(memory.observe(assistant(call.reply, call.tool_calls), turn.observation.split(), hint=hint))
    assert shown == [split_fields(call.messages)[0] for call in acting] and memory.tools == game.tool_schemas
    assert [body["messages"] for body in requests] == [split_fields(call.messages)[0] for call in believing]
    with pytest.raises(UserError, match="another task"):
        BeliefMemory.from_run(tmp_path, url, "m", task="Other.").restore(saved)


def test_a_served_game_sees_what_training_saw(tmp_path):
    script = [f"<think>so</think>{act('012')}", believe("one"), "no action", believe("two"), act("472")]
    prompts = {"first_action": "{action_format}", "action": "{belief}", "belief": "{belief} {recent}"}
    episode = play(script, prompts=prompts)
    write_spec(
        tmp_path,
        game := FixedLock(FixedLock.Settings()).start(episode.task, None),
        prompts=prompts,
    )
    turns = [
        turn_messages(call.reply, (), (), turn.observation) for call, turn in zip(episode.calls[::2], episode.turns)
    ]
    histories = [{"messages": [user(game.task), *(m for turn in turns[:n] for m in turn)]} for n in range(3)]
    with belief_server(script) as (url, requests):
        asyncio.run(ask_each(tmp_path, histories, model="m", base_url=url))
    assert [body["messages"] for body in requests] == [call.messages for call in episode.calls]


def test_an_export_carries_its_mode_and_prompts_and_is_served(abbel, toy_recipe):
    shutil.copy(EXAMPLES / "first_and_latest.py", ".")
    mode = ("--mode", "first_and_latest.py:FirstAndLatest", "--latest", 1)
    assert abbel("train", toy_recipe, *mode, "--steps", 1, "--out", "run").code == 0
    assert abbel("export", "run", "--out", "model").code == 0
    shutil.rmtree("run")
    Path("first_and_latest.py").unlink()
    spec = json.loads(Path("model/agent.json").read_text())
    assert spec["action_tags"] and "FirstAndLatest" in Path("model/README.md").read_text()
    with pytest.raises(UserError, match="trust-code"):
        BeliefMemory.from_run("model", "http://localhost:1/v1", "m", task="T")
    assert BeliefMemory.from_run("model", "http://localhost:1/v1", "m", task="T", trust_code=True).settings.latest == 1

    spec["settings"] |= {"base_url": "http://localhost:1/v1", "host": "0.0.0.0"}  # Such settings are passed over.
    Path("model/agent.json").write_text(json.dumps(spec))
    asked = {"messages": [user("Go."), assistant("a"), user("b")], "seed": 1, "max_tokens": 5}
    tools = [{"type": "function", "function": {"name": "f"}}]
    first, again, refused = asyncio.run(
        ask_each(Path("model"), [asked, asked, {**asked, "tools": tools}], mode="abbel")
    )
    assert first["choices"] == again["choices"] and 0 < first["usage"]["completion_tokens"] <= 5
    assert (
        first["abbel"]["belief_tokens"] > 0 == again["abbel"]["belief_tokens"] and refused["error"]["param"] == "tools"
    )


def test_a_run_of_format_1_is_exported_and_keeps_its_tags(abbel, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "stored" / "format_1", tmp_path, dirs_exist_ok=True)
    for file in (file for file in tmp_path.rglob("*") if file.suffix in (".json", ".jsonl", ".yaml")):
        file.write_bytes(file.read_bytes().replace(b"@HERE@", bytes(tmp_path)))
    assert "repeat its `abbel train`" in abbel("export", "run", "--out", "bare").out
    assert AgentSpec.read(Path("bare")).settings["prompts"] == Run(Path("run")).settings()["prompts"]
    assert abbel("train", "run/recipe.yaml", "--out", "run", "--json").json["settings"]["tool_format"] == "tags"
    assert AgentSpec.read(Path("run")).action_tags == ("action",) and len(Run(Path("run")).metrics()) == 2


def test_a_window_stays_within_a_local_models_context(tiny):
    asked = {"messages": [user("Go."), *turn_messages("a", (), (), "x" * 900) * 6], "max_tokens": 1}
    [reply] = asyncio.run(ask_each(None, [asked], model=str(tiny().folder), mode="window", precision="fp32"))
    assert 2700 < reply["usage"]["prompt_tokens"] <= 4096 - 512
