import asyncio

import pytest

from abbel_cli.agent.episode import EpisodeRunner, play_all
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.settings import TrainSettings
from abbel_cli.envs.base import Score
from abbel_cli.tasks.lock import Lock
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError
from tests.support.scripted import FixedLock, ScriptedEngine, act, believe, play, seen

WITH_BELIEFS = [
    f"<think>THOUGHT-1</think>{act('1 3 5')}",
    f"<think>THOUGHT-2</think>{believe('Belief-A')}",
    f"<think>THOUGHT-3</think>{act('4 2 7')}",
    f"<think>THOUGHT-4</think>{believe('Belief-B')}",
    act("472"),
]
ACTIONS_ONLY = WITH_BELIEFS[::2]


def test_abbel_action_calls_see_no_earlier_reasoning_action_or_observation():
    episode = play(WITH_BELIEFS)
    assert [call.kind for call in episode.calls] == ["action", "belief"] * 2 + ["action"]
    leaks = ["THOUGHT", "1 3 5", "4 2 7", *(line for turn in episode.turns for line in turn.observation.splitlines())]
    for call in episode.calls[::2]:
        assert not [leak for leak in leaks if leak in seen(call.messages)]
    last = seen(episode.calls[-1].messages)
    assert "Belief-B" in last and "Belief-A" not in last
    assert (episode.success, episode.end, episode.reward) == (True, "finished", 10 / 12)


def test_abbel_belief_calls_see_the_previous_belief_and_the_last_exchange_alone():
    episode = play(WITH_BELIEFS)
    prompt = seen(episode.calls[3].messages)
    assert all(part in prompt for part in ("Belief-A", "4 2 7", episode.turns[1].observation))
    assert not any(part in prompt for part in ("THOUGHT", "1 3 5", episode.turns[0].observation))


@pytest.mark.parametrize("keep", [True, False])
def test_full_keeps_the_whole_conversation(keep):
    episode = play(ACTIONS_ONLY, mode="full", keep_reasoning=keep)
    messages = episode.calls[-1].messages
    assert [message["role"] for message in messages] == ["system", *["user", "assistant"] * 2, "user"]
    assert all(part in seen(messages) for turn in episode.turns[:2] for part in (turn.action, turn.observation))
    assert ("THOUGHT-1" in seen(messages)) == keep


def test_full_beliefs_extends_one_conversation_with_every_call():
    calls = play(WITH_BELIEFS, mode="full-beliefs").calls
    for before, after in zip(calls, calls[1:], strict=False):  # noqa: RUF007
        assert after.messages[:-1] == [*before.messages, {"role": "assistant", "content": before.reply}]
    assert seen(calls[-1].messages).count("first:1 absent") == 1


def test_both_writes_beliefs_without_the_history_and_acts_on_the_history_and_the_latest_belief():
    calls = play(WITH_BELIEFS, mode="both").calls
    assert calls[3].messages == play(WITH_BELIEFS).calls[3].messages
    last = seen(calls[4].messages)
    assert all(part in last for part in ("1 3 5", "first:1 absent", "4 2 7", "Belief-B")) and "Belief-A" not in last


def test_mem1_sees_only_its_last_reply_and_observation():
    script = [f"noise<memory>Memo-{n}</memory>{act(guess)}" for n, guess in enumerate(["135", "427", "472"])]
    episode = play(script, mode="mem1")
    last = seen(episode.calls[-1].messages)
    assert "<memory>Memo-1</memory><action>427" in last and episode.turns[1].observation in last
    assert not any(part in last for part in ("Memo-0", "noise", "135"))
    assert [turn.belief for turn in episode.turns] == ["Memo-0", "Memo-1", None]


def test_beliefs_every_two_actions_keep_the_exchanges_in_between():
    calls = play([act("135"), act("689"), believe("Both"), act("427"), act("472")], belief_every=2).calls
    assert [call.kind for call in calls] == ["action", "action", "belief", "action", "action"]
    assert "135" in seen(calls[1].messages) and all(guess in seen(calls[2].messages) for guess in ("135", "689"))
    assert all(part in seen(calls[4].messages) for part in ("Both", "427")) and "689" not in seen(calls[4].messages)


def test_history_as_belief_makes_no_belief_calls_and_drops_reasoning():
    calls = play(ACTIONS_ONLY, belief_source="history").calls
    assert "<belief>Your action: 1 3 5" in seen(calls[-1].messages) and "4 2 7" in seen(calls[-1].messages)
    assert len(calls) == 3 and "THOUGHT" not in seen(calls[-1].messages)


def test_a_frozen_writer_gets_the_belief_calls():
    settings, env = TrainSettings(belief_source="frozen"), FixedLock(FixedLock.Settings())
    actor, writer = ScriptedEngine(ACTIONS_ONLY), ScriptedEngine(WITH_BELIEFS[1::2])
    assert asyncio.run(EpisodeRunner(env, ModelPlayer(actor, settings, writer), settings, "train", 0).run()).success
    assert (len(actor.calls), len(writer.calls)) == (3, 2)


def test_caps_cut_what_the_next_call_sees():
    episode = play(WITH_BELIEFS, max_belief_tokens=4, max_observation_tokens=7)
    assert (episode.turns[0].belief, episode.turns[0].belief_tokens, episode.turns[0].observation) == (
        "Beli",
        4,
        "first:1",
    )
    assert "<belief>Beli</belief>" in seen(episode.calls[2].messages)


def test_an_unparsable_belief_is_asked_for_again_with_the_failed_reply():
    episode = play([act("135"), "no tags here", believe("Now"), act("472")])
    retry = episode.calls[2].messages
    assert retry[:-2] == episode.calls[1].messages and retry[-2]["content"] == "no tags here"
    assert "format" in retry[-1]["content"] and [call.parsed for call in episode.calls] == [True, False, True, True]


@pytest.mark.parametrize("slip", [act("112"), "no action"])
def test_an_invalid_action_spends_a_call_and_no_attempt(slip):
    episode = play([slip, believe("Same"), act("472")])
    assert (episode.reward, episode.metrics["regret"], episode.turns[0].valid) == (1.0, 1, False)
    assert episode.turns[0].observation in seen(episode.calls[1].messages)


@pytest.mark.parametrize("script", [["no action"], [act("135"), "no belief"]])
def test_a_slip_may_end_the_episode(script):
    episode = play(script, on_slip="end")
    assert (episode.end, episode.reward) == ("parse_failure", -1)


@pytest.mark.parametrize(
    ("reply", "mode", "split", "end", "calls"),
    [
        (act("135") + believe("x"), "abbel", "train", "out_of_turns", 23),
        (act("111") + believe("x"), "abbel", "train", "out_of_calls", 23),
        (act("135"), "abbel", "train", "out_of_calls", 23),
        (act("111"), "full", "train", "out_of_calls", 24),
        (act("111"), "full", "test", "out_of_calls", 12),
    ],
)
def test_the_papers_limit_on_calls(reply, mode, split, end, calls):
    episode = play(lambda *_: reply, mode=mode, split=split, call_limit="paper")
    assert (episode.end, len(episode.calls), episode.reward, episode.metrics["regret"]) == (end, calls, -1, 12)


def test_overflow_is_its_own_end_and_keeps_the_calls_made():
    episode = play([act("135"), PromptTooLong()])
    assert (episode.end, episode.reward, len(episode.calls)) == ("overflow", -1, 1)


def test_an_outage_is_an_error_and_not_a_score():
    episode = play([act("135"), ServiceError("down")])
    assert (episode.end, episode.reward, episode.error) == ("error", None, "down")


def test_a_reward_that_is_not_finite_is_an_error(monkeypatch):
    async def score(self, episode):
        return Score(float("nan"))

    monkeypatch.setattr(Lock, "score", score)
    assert "not finite" in play([act("472")]).error


def test_actions_of_several_kinds_cannot_do_without_tags(monkeypatch):
    monkeypatch.setattr(Lock, "action_tags", ("ask", "code"))
    with pytest.raises(AbbelError, match="by their tags"):
        play(["472"], prompts={"tags": False})


def test_every_call_has_a_stream_of_its_own():
    def seeds(seed):
        engine, settings = ScriptedEngine(lambda *_: act("135") + believe("x")), TrainSettings(seed=seed)
        env, player = FixedLock(FixedLock.Settings()), ModelPlayer(engine, settings)
        plays = [
            EpisodeRunner(env, player, settings, split, i, m)
            for split in ("train", "test")
            for i in (0, 1)
            for m in (0, 1)
        ]
        asyncio.run(play_all(plays, 8, lambda episode: None))
        return [sampling.seed for _, sampling in engine.calls]

    assert seeds(0) == seeds(0)
    assert len({*seeds(0), *seeds(1)}) == 2 * 8 * 23


@pytest.mark.parametrize(("failing", "stops"), [(3, False), (20, True)])
def test_errors_stop_a_job_only_when_they_persist(failing, stops):
    settings, env, done = TrainSettings(), FixedLock(FixedLock.Settings()), []
    player = ModelPlayer(ScriptedEngine([ServiceError("down")] * failing + [act("472")] * 20), settings)
    job = play_all((EpisodeRunner(env, player, settings, "test", index) for index in range(20)), 4, done.append)
    if stops:
        with pytest.raises(AbbelError, match="down"):
            asyncio.run(job)
    else:
        asyncio.run(job)
        assert (len(done), sum(episode.failed for episode in done)) == (20, 3)
