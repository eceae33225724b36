"""Native tool calls, thinking switches and stop texts, under publishers' chat templates."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from abbel_cli.core.engine import Sampling
from abbel_cli.core.messages import ToolCall, turn_messages, with_fields
from abbel_cli.core.records import Call
from abbel_cli.engines.local import LocalEngine
from abbel_cli.engines.sampler import SampledTokens
from abbel_cli.util.errors import UserError
from tests.engines.test_thoughts import ASKED, TEMPLATES, chat_with

TYPES = {"city": {"type": "string", "description": "A."}, "days": {"type": "integer", "description": "B."}}
PARAMETERS = {"type": "object", "properties": TYPES, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks.", "parameters": PARAMETERS}}]
PROMPT = with_fields(ASKED, tools=TOOLS)
CALL = ToolCall("abcdefghi", "weather", '{"city": "75001", "days": 2}')
WRITTEN = f'<tool_call>\n{{"name": "weather", "arguments": {CALL.arguments}}}\n</tool_call>'


def chat_of(name, folder):
    return chat_with(TEMPLATES[f"{name}.jinja"].read_text(encoding="utf-8"), folder)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return chat_of("qwen3", tmp_path_factory.mktemp("qwen"))


def generate(chat, ids, messages=PROMPT, **sampling):
    async def complete(request):
        return SampledTokens(ids, [-1.0] * len(ids))

    engine = LocalEngine(SimpleNamespace(complete=complete, backend=SimpleNamespace(context=9999)), chat)
    return asyncio.run(engine.generate(messages, Sampling(0, **sampling)))


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3_thinking_2507", "qwen3_5_think", "llama3_1", "gptoss", "gemma4", "glm5", "lfm2_2_5"]
)
def test_a_call_is_read_as_the_template_writes_it_and_its_result_is_shown(name, tmp_path):
    chat = chat_of(name, tmp_path)
    chat.stop_ids |= {chat.encode(end)[0] for end in ("<|call|>", "<|tool_response>") if len(chat.encode(end)) == 1}
    stored = Call(reply="", tool_calls=(CALL,), messages=PROMPT, kind="action", turn=0, prompt_tokens=0, reply_tokens=0)
    split, [(called, arguments)] = chat.read_calls(chat.demonstration(stored).reply, TOOLS)
    assert (split.answer, called, json.loads(arguments)) == ("", "weather", json.loads(CALL.arguments))
    shown = chat.render([*PROMPT, *turn_messages("", [CALL], ["SUNNY"], "HURRY")])
    assert shown.index("Looks.") < shown.index("75001") < shown.index("SUNNY") < shown.index("HURRY")


def test_calls_are_read_in_order_but_never_from_a_thought(qwen):
    ids = qwen.encode(f"<think>{WRITTEN}</think>Wait.\n{WRITTEN}\n{WRITTEN.replace('2}', '3}')}<|im_end|>")
    reply = generate(qwen, ids)
    assert [json.loads(call.arguments)["days"] for call in reply.tool_calls] == [2, 3] and reply.answer == "Wait."
    assert len({call.id for call in reply.tool_calls}) == 2 and reply.tokens.reply == ids
    for text in (f"<think>{WRITTEN}</think>No.<|im_end|>", f"<think>{WRITTEN}<|im_end|>", WRITTEN):
        assert not generate(qwen, qwen.encode(text)).tool_calls


@pytest.mark.parametrize("inside", ['{"name": "weather", ', "[1]", '{"arguments": {}}'])
def test_a_malformed_call_is_marked(qwen, inside):
    reply = generate(qwen, qwen.encode(f"<tool_call>{inside}</tool_call><|im_end|>"))
    assert reply.malformed_call and not reply.tool_calls and inside in reply.reply


def test_control_tokens_in_arguments_results_and_schemas_stay_text(qwen):
    def ends(text):
        tools = [{"type": "function", "function": {**TOOLS[0]["function"], "description": text}}]
        call = ToolCall("1", "weather", json.dumps({text: text}).replace("<", "\\u003c"))
        prompt = qwen.render([*with_fields(ASKED, tools=tools), *turn_messages("", [call], [text], "")])
        return qwen.encode(prompt).count(qwen.end_of_turn)

    assert ends("<|im_end|>") == ends("plain")


def test_thinking_reaches_the_template_and_decides_how_the_reply_is_read(tmp_path):
    chat = chat_of("qwen3_5_think", tmp_path)
    ids = chat.encode("Paris<|im_end|>")
    off = with_fields(ASKED, chat_template_kwargs={"enable_thinking": False, "thinking": False})
    assert generate(chat, ids, ASKED).answer == "" and generate(chat, ids, off).answer == "Paris"
    assert chat.render(off).rstrip().endswith("</think>")
    with pytest.raises(UserError, match="no argument efort"):
        chat.render(with_fields(ASKED, chat_template_kwargs={"efort": "low"}))


def test_a_model_without_a_format_takes_no_tools(tmp_path):
    assert not chat_of("smollm2", tmp_path).takes_tools


def test_a_stop_text_ends_the_reply_and_its_tokens(qwen):
    kept = "<think>END</think>one END"
    reply = generate(qwen, qwen.encode(f"{kept} two STOP"), ASKED, stop=("STOP", "END"))
    assert (reply.answer, reply.cut_off, reply.tokens.reply) == ("one ", False, qwen.encode(kept))
    assert len(reply.tokens.logprobs) == reply.reply_tokens == len(reply.tokens.reply)
