import asyncio

import pytest

from abbel_cli import BeliefMemory, UserError
from tests.support.belief_server import belief_server
from tests.support.scripted import FixedLock, act, believe, play, seen


@pytest.mark.parametrize("mode", ["abbel", "full", "full-beliefs", "both", "mem1"])
@pytest.mark.parametrize("every", [1, 2])
def test_its_messages_are_those_of_the_episode_loop(mode, every):
    actions = iter(["012", "345", "678", "472"])
    beliefs = iter(["no tags", believe("one"), believe("two"), "none again", believe("three")])

    def script(messages, sampling):
        wants_belief = "inside <belief>" in messages[-1]["content"]
        return next(beliefs) if wants_belief else "<memory>m</memory>" + act(next(actions))

    episode = play(script, mode=mode, belief_every=every)
    acting, believing = ([call for call in episode.calls if call.kind == kind] for kind in ("action", "belief"))
    game = FixedLock(FixedLock.Settings()).start({"secret": "472"}, None)
    task_prompt = {"task": game.task, "instructions": game.instructions, "action_format": game.action_format}
    with belief_server(call.reply for call in believing) as (url, requests):
        memory = BeliefMemory(url, "m", **task_prompt, mode=mode, belief_every=every)
        shown = [memory.messages()]
        shown += [memory.observe(t.action, t.observation, c.reply) for t, c in zip(episode.turns[:-1], acting)]
    assert episode.success and shown == [call.messages for call in acting]
    assert [request["messages"] for request in requests] == [call.messages for call in believing]
    assert [(c.turn, c.parsed) for c in memory.calls] == [(c.turn, c.parsed) for c in believing]
    assert memory.belief == next((turn.belief for turn in reversed(episode.turns) if turn.belief), None)


def test_a_turn_is_kept_until_a_belief_covers_it():
    with belief_server(["no", "no", believe("both turns")]) as (url, requests):
        memory = BeliefMemory(url, "m", task="Find it.", attempts=2)
        assert "a cellar" in seen(memory.observe("go down", "a cellar")) and memory.belief is None
        assert "a cellar" not in seen(memory.observe("look", "a key")) and memory.belief == "both turns"
    assert "a cellar" in seen(requests[-1]["messages"])


def test_after_an_error_the_same_call_may_be_repeated_even_inside_a_loop():
    async def agent(memory):
        with pytest.raises(UserError):
            await memory.aobserve("go down", "a cellar")
        return memory.observe("go down", "a cellar")

    with belief_server([404, believe("below")]) as (url, requests):
        assert "below" in seen(asyncio.run(agent(BeliefMemory(url, "m", task="Find it."))))
        with pytest.raises(UserError, match="temprature"):
            BeliefMemory(url, "m", task="", temprature=0)
    assert seen(requests[1]["messages"]).count("a cellar") == 1
