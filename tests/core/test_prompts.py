import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli import Reply
from abbel_cli.core.prompts import Grammar, Prompts, render


def read(prompts, text, cut_off, *tags):
    found = prompts.read(Reply(reply=text, cut_off=cut_off, prompt_tokens=0, reply_tokens=0), Grammar(tags))
    return found and (found.tag, found.text)


@pytest.mark.parametrize(
    ("reply", "cut_off", "expected"),
    [
        ("<action> 1 2\n3 </action>", False, ("action", "1 2\n3")),
        ("<ACTION>x</Action>", False, ("action", "x")),
        ("<action>x</action><action>y</action>", False, ("action", "x")),
        ("I will use <action> tags: <action>x</action>", False, ("action", "x")),
        ("<think>or <action>y</action>?</think><action>x</action>", False, ("action", "x")),
        ("or <action>y</action>?</think><action>x</action>", False, ("action", "x")),
        ("<action>x</action><think>done</think>", False, ("action", "x")),
        ("<think>so <action>x</action>", False, None),
        ("<think>or <action>y</action>? But", True, None),
        ("<answer>a</answer><action>x</action>", False, ("action", "x")),
        ("<answer>a</answer>", False, ("answer", "a")),
        ("<action>x", True, None),
        ("<action> </action>", False, None),
        ("x", False, None),
    ],
)
def test_reading_a_reply(reply, cut_off, expected):
    assert read(Prompts(), reply, cut_off, "action", "answer") == expected


def test_without_tags_a_cut_off_reply_is_no_answer():
    assert read(Prompts(tags=False), " 12 ", False, "action") == ("action", "12")
    assert read(Prompts(tags=False), "12", True, "action") is None


@given(st.text(), st.text().filter(str.strip), st.text(), st.booleans())
def test_what_is_written_is_read_back_unchanged(before, text, after, tags):
    prompts = Prompts(tags=tags)
    reply = f"<think>{before}</think>{prompts.write('belief', text)}{after if tags else ''}"
    assert read(prompts, reply, False, "belief") == ("belief", text.strip())


def test_rendering_drops_empty_paragraphs_and_leaves_values_alone():
    assert render("A {task}\n\nHint: {hint}\n\nB", task="{hint}\n\n\n x", hint="") == "A {hint}\n\n\n x\n\nB"


@pytest.mark.parametrize("template", ["{secret}", "{task.__class__}", "{}", "{belief"])
def test_an_unknown_placeholder_is_refused(template):
    with pytest.raises(ValueError, match="Prompts"):
        Prompts(action=template)


def test_the_agent_and_environments_import_without_torch():
    code = "import abbel_cli.agent.episode, abbel_cli.tasks.lock, abbel_cli.engines.http, sys\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
