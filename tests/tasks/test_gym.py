import asyncio
import importlib.util
import json
import logging
import random
from pathlib import Path

import pytest

from abbel_cli import Action, Clients, GymEnvironment
from abbel_cli.tasks.gym import Gym
from tests.support.scripted import act, believe, play, seen

needs_gem = pytest.mark.skipif(importlib.util.find_spec("gem") is None, reason="gem-llm is not installed")


def gem_env(**settings):
    env = Gym(Gym.Settings(**settings))
    asyncio.run(env.open(Clients()))
    return env


class Corridor:
    closed = 0

    def reset(self, seed=None):
        self.place = 0
        return "Walk east.", {}

    async def step(self, action):
        self.place += action == "east"
        return f"Room {self.place}", 0.25, self.place == 2, False, {"is_success": self.place == 2}

    def close(self):
        Corridor.closed += 1


class Walk(GymEnvironment):
    def make(self):
        return Corridor()


@pytest.mark.parametrize("threads", [False, True])
def test_any_class_with_reset_and_step(threads):
    env, closed = Walk(Walk.Settings(max_turns=3, threads=threads)), Corridor.closed
    won = play([act("west"), act("east"), act("east")], env, mode="full")
    assert (won.reward, won.success, won.end, Corridor.closed) == (0.75, True, "finished", closed + 1)
    assert play([act("west")] * 3, env, mode="full").reward == 0.75
    assert play(["no action"] * 6, env, mode="full").reward == -0.1


def test_the_old_gym_interface_is_named(monkeypatch):
    monkeypatch.setattr(Corridor, "reset", lambda self, seed: "Walk east.")
    assert "return (observation, info)" in play([], Walk(Walk.Settings())).error


@needs_gem
def test_interleaved_games_equal_plain_gem_and_leave_global_state_alone():
    """2048 draws from the global generator on every move."""
    logs = (logging.root.level, list(logging.root.handlers))
    env, moves = gem_env(game="game:Game2048-v0-easy"), ["up", "left", "down", "right"] * 3

    def plain(seed):
        game = env.make()
        game.reset(seed=seed)
        return [game.step(f"\\boxed{{{move}}}")[4]["suffix"] for move in moves]

    async def interleaved():
        games, boards = [env.start({"seed": seed}, None) for seed in (1, 2)], [[], []]
        for game in games:
            await game.open()
        for move in moves:
            for game, its in zip(games, boards):
                await game.step(Action("action", move))
                its.append(game.hint())
        return boards

    expected, state = [plain(1), plain(2)], random.getstate()
    assert asyncio.run(interleaved()) == expected and expected[0] != expected[1]
    assert random.getstate() == state and (logging.root.level, logging.root.handlers) == logs


@needs_gem
def test_a_gem_game_in_abbel_mode():
    env = gem_env(game_options={"max_number": "3", "max_turns": "3"})
    guesses = iter(["1", "\\boxed{2}", "3"])
    episode = play(lambda m, s: believe("not yet") if "updated belief" in seen(m) else act(next(guesses)), env)
    assert (episode.reward, episode.success, episode.max_turns) == (1, True, 3)
    assert all("between 1 and 3" in seen(call.messages) for call in episode.calls)


@needs_gem
def test_gem_games_pass_the_check_and_a_misspelt_one_is_named(abbel):
    for game in ("game:Minesweeper-v0-random", "game:Mastermind-v0-easy"):
        assert abbel("env", "check", "gym", "--game", game, "--check-tasks", 2, "--json").json["broken"] == {}
    assert abbel("env", "check", "gym", "--game", "Mastermind-v0-easy").refused("game:Mastermind-v0-easy")


@needs_gem
def test_a_real_model_trains_on_a_gem_game_with_graded_beliefs(abbel, smol):
    """No episode of the first step succeeds, so only reconstruction has something to grade by."""
    flags = ["--grader", "reconstruction", "--steps", 1, "--out", "run", "--json"]
    assert abbel("train", "example-gem", *flags).json["grad_norm"] > 0
    episodes = map(json.loads, Path("run/episodes/step_1.jsonl").read_text().splitlines())
    assert any(any(pair["advantages"]) for episode in episodes for pair in episode["pairs"])


def test_not_acting_never_pays():
    class Costly(Corridor):
        async def step(self, action):
            return "Still here.", -1, False, False, {}

    class Toll(GymEnvironment):
        make = Costly

    env = Toll(Toll.Settings(max_turns=5))
    idle, trying = (play(lambda *_, reply=reply: reply, env, mode="full") for reply in ("no action", act("east")))
    assert idle.reward < trying.reward == -5
