"""Thought and answer are split rightly under every chat template that trl ships."""

import re
from importlib.resources import files

import pytest

from abbel_cli.core.records import Call
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.util.errors import UserError
from tests.support.models import tokenizer

TEMPLATES = {file.name: file for file in files("trl").joinpath("chat_templates").iterdir() if ".jinja" in file.name}
CONTROL = re.compile(r"<\|[\w]+\|?>|<\w+\|>|<｜[^｜]+｜>|</?think>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
ASKED = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Which?"}]
TEMPTING = "maybe <action>1</action>, or not"


def chat_with(source, folder):
    core = tokenizer(source)
    core.add_tokens(sorted(set(CONTROL.findall(source))), special_tokens=True)
    core.bos_token = "<|start|>"
    core.save_pretrained(folder)
    return ChatFormat(folder, "model")


@pytest.fixture(scope="module", params=sorted(TEMPLATES))
def chat(request, tmp_path_factory):
    try:
        return chat_with(TEMPLATES[request.param].read_text(encoding="utf-8"), tmp_path_factory.mktemp("chat"))
    except UserError as refusal:
        pytest.fail(str(refusal))


def sampled(chat, reply):
    call = Call(reply=reply, prompt_tokens=0, reply_tokens=0, kind="action", turn=0, messages=ASKED)
    return chat.demonstration(call).reply[:-1]


def test_the_answer_is_all_that_follows_the_thought(chat):
    split = chat.read_reply(sampled(chat, f"<think>{TEMPTING}</think><action>2</action>"))
    assert split.answer.strip() == "<action>2</action>" and f"<think>{TEMPTING}</think>" in split.text
    assert chat.read_reply(sampled(chat, "<action>2</action>")).answer.strip() == "<action>2</action>"


def test_a_thought_that_is_cut_off_holds_no_answer(chat):
    ids = sampled(chat, f"<think>{TEMPTING}</think>")
    cut = next(size for size in range(len(ids) + 1) if TEMPTING in chat.decode(ids[:size]))
    assert chat.read_reply(ids[:cut]).answer.strip() == ""


def test_control_tokens_in_a_message_stay_text(chat):
    markup = [text for text in chat.tokenizer.get_added_vocab() if text in chat.template.source]
    added = set(chat.tokenizer.get_added_vocab().values())

    def control_ids(text):
        return [i for i in chat.encode(chat.render([ASKED[0], {"role": "user", "content": text}])) if i in added]

    assert control_ids("a " + " ".join(markup)) == control_ids("a")


def test_the_templates_show_their_markers(tmp_path):
    found = {
        name: chat_with(TEMPLATES[name].read_text(), tmp_path).template for name in ("gptoss.jinja", "qwen3.jinja")
    }
    assert "analysis" in found["gptoss.jinja"].markers.open and found["qwen3.jinja"].markers.close == "</think>"


def test_a_template_that_reads_the_clock_gets_one_date(tmp_path):
    chat = chat_with("{{ strftime_now('%d %b %Y') }}{% for m in messages %}{{ m.content }}{% endfor %}", tmp_path)
    assert chat.render(ASKED).startswith("01 Jan 2026")
