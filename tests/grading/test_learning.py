"""Grades alone must teach a model what to write in its beliefs."""

import json
from pathlib import Path
from statistics import fmean

import pytest

from abbel_cli.core.episode_files import read_episodes

GRADERS = """
def right(case):
    return float("yes" in case.belief)


def flipped(case):
    return -right(case)
"""
PROMPTS = {"tags": False, "system": "", "first_action": "Act.", "action": "Act.", "belief": "Believe."}


def share_of_good_beliefs(step):
    episodes = read_episodes(Path(f"run/episodes/step_{step}.jsonl"))
    return fmean("yes" in turn.belief for episode in episodes for turn in episode.turns if turn.belief)


@pytest.mark.parametrize(("grader", "expected"), [("right", 1), ("flipped", 0)])
def test_beliefs_follow_their_grades(abbel, toy_recipe, grader, expected):
    """The warm start writes either belief, and the reward does not tell them apart."""
    Path("graders.py").write_text(GRADERS)
    lessons = [("Act.", "go"), ("Believe.", "yes"), ("Believe.", "not")] * 8
    chats = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in lessons]
    Path("chat.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    toy_recipe.write_text(json.dumps({**json.loads(toy_recipe.read_text()), "prompts": PROMPTS}))
    flags = ["--warm-start-from", "chat.jsonl", "--warm-start-steps", 60, "--warm-start-lr", 0.01]
    flags += ["--grader", f"graders.py:{grader}", "--steps", 10, "--tasks-per-step", 16, "--lr", 0.003]
    assert abbel("train", toy_recipe, *flags, "--out", "run").code == 0
    assert share_of_good_beliefs(1) == pytest.approx(0.5, abs=0.25)
    assert share_of_good_beliefs(10) == pytest.approx(expected, abs=0.1)
