"""The modes that keep to a budget, passive observations, and the tokens that a cache would save."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli import Call, Environment, Episode, Game, Observation, Score
from abbel_cli.agent.budgeted import fewest
from abbel_cli.agent.prefix_cache import PrefixCounter
from abbel_cli.core.episode_files import episode_line
from abbel_cli.core.records import Tokens
from abbel_cli.util.sequences import common_prefix
from tests.support.scripted import play, seen

TERSE = {"tags": False, "system": "S", "first_action": "T {hint}", "chat_action": "{observation} {hint}", "masked": "?"}
TERSE |= {"chat_first": "T {observation} {hint}", "action": "T [{belief}] {recent} {hint}", "no_belief": "-"}
TERSE |= {"belief": "B [{belief}] {recent}", "exchange": "{observation}", "passive": "{observation}"}


class Stream(Environment):
    """Shows each text in turn. After one that starts with p, no action is asked for."""

    def draw(self, split, index, seed):
        return {}

    def start(self, task, rng):
        return StreamGame(self.settings)


class StreamGame(Game):
    def __init__(self, texts):
        self.opens_passively = texts[0] == "p"
        self.texts, self.max_turns = texts[self.opens_passively :], len(texts) + 1

    def hint(self):
        return f"h{self.turns_used % 10}"

    async def step(self, action=None):
        if self.turns_used == len(self.texts):
            return Observation("end", done=True)
        return Observation(text := self.texts[self.turns_used], passive=text.startswith("p"), reward=0.5)

    proceed = step

    async def score(self, episode):
        return Score(1)


def stream(texts, mode, budget, prompts=TERSE, **settings):
    def reply(messages, sampling):
        return f"sum{len(messages[-1]['content'])}" if messages[-1]["content"].startswith("B") else "a"

    episode = play(reply, Stream(texts), mode=mode, max_prompt_tokens=budget, prompts=prompts, **settings)
    assert episode.end == "finished", episode.error
    return episode


def last(episode):
    return [message["content"] for message in episode.calls[-1].messages]


FOUR = ["one1", "two2", "six3", "ten4"]


def test_a_window_keeps_the_latest_whole_turns_that_fit():
    assert last(stream(FOUR, "window", 30)) == ["S", "T h0", "a", "six3 h3", "a", "ten4 h4"]
    assert last(stream(FOUR, "window", 999)) == last(stream(FOUR, "full", 999))
    assert last(stream(FOUR, "window", 999, keep_turns=1)) == ["S", "T h0", "a", "ten4 h4"]
    assert last(stream(FOUR, "window", 999, keep_turns=0)) == ["S", "T h4"]


def test_masking_hides_old_observations_and_then_drops_old_turns():
    assert last(stream(FOUR, "mask", 40))[2:] == ["a", "? h1", "a", "? h2", "a", "six3 h3", "a", "ten4 h4"]
    assert last(stream(FOUR, "mask", 25))[2:] == ["a", "? h3", "a", "ten4 h4"]
    assert seen(stream(FOUR, "mask", 999, keep_observations=1).calls[-1].messages).count("?") == 3


def test_a_summary_restarts_the_conversation_from_a_belief():
    episode = stream(FOUR, "summary", 30)
    assert [call.kind[0] for call in episode.calls] == list("aaabaa")
    assert episode.calls[3].messages[-1]["content"] == "B [-] one1\ntwo2\nsix3" and episode.turns[2].belief == "sum20"
    assert last(episode) == ["S", "T [sum20]  h3", "a", "ten4 h4"]
    kept = stream(FOUR, "summary", 99, compact_at=30, keep_turns=1)
    assert [message["content"] for message in kept.calls[4].messages] == ["S", "T [sum20]  ", "a", "six3 h3"]


def test_passive_observations_cost_no_action_call():
    texts = ["p", "p1", "p2", "x3"]
    episode = stream(texts, "abbel", 99)
    assert [call.kind[0] for call in episode.calls] == list("bbba") and episode.reward == 2.5
    assert [(turn.action, turn.valid) for turn in episode.turns] == [(None, True)] * 3 + [("a", True)]
    assert [last(stream(texts, *how)) for how in (("full", 99), ("window", 12))] == [
        ["S", "T p1\np2\nx3 h3"],
        ["S", "T p2\nx3 h3"],
    ]


@pytest.mark.parametrize("mode", ["window", "mask", "summary"])
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 14)), min_size=1, max_size=30), st.integers(45, 90))
def test_no_prompt_passes_the_budget_and_a_summary_misses_nothing(mode, shapes, budget):
    texts = [f"{'p' if passive else 'x'}{n}:{'.' * size}" for n, (passive, size) in enumerate(shapes)] + ["x!"]
    episode = stream(texts, mode, budget)
    assert max(call.prompt_tokens for call in episode.calls) <= budget
    assert last(episode)[-1].endswith(f"h{len(texts) % 10}")
    read = [seen(call.messages) for call in episode.calls if call.kind == "belief" or call is episode.calls[-1]]
    assert all(sum(text in prompt for prompt in read) == 1 for text in (texts if mode == "summary" else ["x!"]))


@pytest.mark.parametrize("mode", ["abbel", "full", "window", "mask", "summary"])
def test_two_thousand_turns_are_stored_in_under_ten_megabytes(mode):
    texts = [f"x{n} " + "word " * (2 if mode == "full" else 60) for n in range(2000)]
    budget = {"full": 10**6, "mask": 5800}.get(mode, 8000)
    episode = stream(texts, mode, budget, {**TERSE, "system": "rule " * 1000})
    assert len(line := episode_line(episode)) < 10**7
    assert [call.messages for call in Episode.model_validate_json(line).calls[::97]] == [
        call.messages for call in episode.calls[::97]
    ]


@given(st.integers(-1, 40), st.integers(0, 45))
def test_the_search_finds_the_least(most, needed):
    assert fewest(most, lambda count: count >= needed) == max(min(most, needed), 0)


@given(st.lists(st.tuples(*[st.lists(st.integers(0, 1), min_size=1, max_size=6)] * 2), max_size=12))
def test_cached_tokens_are_the_longest_prefix_that_any_earlier_call_computed(calls):
    counter, computed = PrefixCounter(), []
    for prompt, reply in calls:
        sizes = {"prompt_tokens": len(prompt), "reply_tokens": len(reply), "tokens": Tokens(prompt, reply, [])}
        found = counter.cached_tokens(Call(reply="", kind="action", turn=0, **sizes))
        assert found == max((common_prefix(prompt, earlier) for earlier in computed), default=0)
        computed.append(prompt + reply[:-1])


def test_a_budget_too_small_for_one_turn_is_refused(abbel, toy_recipe):
    for command in ("train", "eval"):
        assert abbel(command, toy_recipe, "--mode", "window", "--max-prompt-tokens", 150).refused("one turn")
