"""Every mode gets the same tries, the same information and one copy of the rules."""

import json

import pytest

from abbel_cli import Episode, ToolEnvironment
from abbel_cli.core.episode_files import episode_line
from tests.support.scripted import act, believe, play, seen

MODES = ["abbel", "full", "full-beliefs", "both", "mem1"]


def look(place: str) -> str:
    """MANUAL"""
    return f"nothing in {place}"


class Rooms(ToolEnvironment):
    tools = [look]

    def rows(self, split):
        return [{"question": f"Where, in {split}?", "answer": "attic"}] * 2 if split == "test" else []


def always(action):
    def reply(messages, sampling):
        return believe("notes") if "updated belief" in messages[-1]["content"] else f"<memory>notes</memory>{action}"

    return reply


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("mode", MODES)
def test_each_gets_two_tries_at_each_turn(mode, split):
    episode = play(always(act("no guess")), split=split, mode=mode)
    assert (episode.end, len(episode.turns)) == ("out_of_calls", 2 * episode.max_turns)


@pytest.mark.parametrize("mode", MODES)
def test_the_rules_stand_once_in_every_prompt(mode):
    episode = play(always("<look>hall</look>"), Rooms(Rooms.Settings()), "test", mode=mode)
    prompts = [seen(call.messages) for call in episode.calls]
    assert len(episode.turns) == 6 and {prompt.count("MANUAL") for prompt in prompts} == {1}
    assert max(prompt.count("your answer</answer>") + prompt.count("leave out plans") for prompt in prompts) <= 2


def test_a_belief_is_told_which_tool_was_called():
    episode = play(always("<look>hall</look>"), Rooms(Rooms.Settings()), "test")
    assert "<look>hall</look>" in seen(episode.calls[1].messages)


@pytest.mark.parametrize("settings", [*({"mode": mode} for mode in MODES), {"belief_source": "history"}], ids=str)
def test_a_stored_episode_is_linear_in_its_turns_and_reads_back_whole(settings):
    def stored(turns):
        episode = play(always("<look>hall</look>"), Rooms(Rooms.Settings(max_turns=turns)), "test", **settings)
        line = episode_line(episode)
        assert Episode.model_validate_json(line) == episode and len(json.loads(line)["turns"]) == turns
        return len(line)

    assert stored(400) < 2.1 * stored(200)
