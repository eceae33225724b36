import asyncio
import json
import random
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.core.settings import TrainSettings
from abbel_cli.envs.registry import load_environment
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.tasks.games import mastermind as mastermind_posterior
from abbel_cli.tasks.games import wordle as wordle_posterior
from abbel_cli.tasks.games.data import GAMES
from abbel_cli.tasks.games.mastermind import Mastermind
from abbel_cli.tasks.games.simulated import read_verdict
from abbel_cli.tasks.games.wordle import Wordle
from abbel_cli.util.errors import PromptTooLong
from abbel_cli.util.progress import Progress
from tests.support.provider import game_file
from tests.support.scripted import CharacterCounter, ScriptedEngine, play, seen

PAPRIKA = Path(__file__).parents[3] / "shared/data/paprika"


@pytest.fixture
def game(tmp_path):
    """An environment with one secret. Its simulator and judge answer from lists."""

    def make(name, secret, simulator=(), judge=(), **settings):
        file = tmp_path / f"{name}.json"
        file.write_text(json.dumps(game_file(name, eval=[{"env": secret, "agent": "things"}])))
        env_class = load_environment(name)
        env = env_class(env_class.Settings(data=file, **settings))
        engines = iter([ScriptedEngine(list(simulator)), ScriptedEngine(list(judge))])

        class Scripted:
            progress = Progress()

            async def model(self, *address):
                return next(engines)

        asyncio.run(env.open(Scripted()))
        return env

    return make


def moves(env, *texts):
    return play([f"<Answer>{text}</Answer>" for text in texts], env, "test", mode="full")


def test_the_two_letter_rules():
    feedback = wordle_posterior.feedback
    assert feedback("tatty", "toast", "membership") == ["correct", "elsewhere", "elsewhere", "elsewhere", "absent"]
    assert feedback("tatty", "toast", "counted") == ["correct", "elsewhere", "elsewhere", "surplus", "absent"]
    assert feedback("eerie", "crane", "counted") == ["surplus", "surplus", "elsewhere", "absent", "correct"]
    rules = [load_recipe(name).for_evaluation({}).env_settings.letter_rule for name in ("wordle", "wordle-paper")]
    assert rules == ["counted", "membership"]


def test_wordle_takes_any_five_characters(game):
    episode = moves(game("wordle", "toast"), "toasts", "t4tty", " TOAST ")
    assert "6 characters" in episode.turns[0].observation
    assert episode.turns[1].observation.splitlines()[:2] == [
        "Letter 1, t, is correct here.",
        "Letter 2, 4, is not in the word.",
    ]
    assert (episode.success, episode.reward, episode.metrics) == (True, 1, {"steps_to_win": 1})


def test_mastermind_counts_and_names_each_mistake(game):
    episode = moves(game("mastermind", "5959", max_turns=8), "9 5\n55", "12a", "12a4", "١٢٣٤", "5 9 5 9")
    expected = ["9 5 5 5 has 1 exact and 2 partial", "3 characters", "only the digits", "only the digits", "Goal"]
    assert all(words in turn.observation for words, turn in zip(expected, episode.turns, strict=True))
    assert episode.metrics["steps_to_win"] == 5 / 8


@pytest.mark.parametrize(("name", "secret"), [("wordle", "toast"), ("mastermind", "0012")])
def test_an_episode_has_exactly_its_horizon_and_every_mistake_uses_a_step(game, name, secret):
    """Echoing the marker wins nothing."""
    script = ["<answer>Goal reached</answer>", secret, f"<answer>{secret}", f"<answer>{secret}</answer>"]
    episode = play(script, game(name, secret), "test", mode="full", max_calls=9)
    assert (episode.end, episode.success, episode.metrics) == ("out_of_turns", False, {})
    assert [turn.action for turn in episode.turns] == ["Goal reached", None, None]
    assert all(f"step {n} of 3" in call.messages[-1]["content"] for n, call in enumerate(episode.calls, 1))


WORDS = ["".join(word) for word in product("abcz", repeat=5)]


@given(
    st.text("abc", min_size=5, max_size=5), st.lists(st.text("abc!", min_size=5, max_size=5), max_size=3), st.booleans()
)
def test_wordles_posterior_equals_trying_every_word(secret, guesses, counted):
    """z stands for all the letters that are never guessed."""
    rule, feedback = "counted" if counted else "membership", wordle_posterior.feedback
    known, left = wordle_posterior.WordlePosterior(rule), WORDS
    for guess in guesses:
        marks = feedback(guess, secret, rule)
        known, left = known.after(guess, marks), [word for word in left if feedback(guess, word, rule) == marks]
    assert [word for word in WORDS if known.allows(word)] == left
    assert [set(slot) & set("abcz") for slot in known.slots] == [set(letters) for letters in zip(*left)]
    assert known.matches(known.read(known.text)) and known.matches(known.candidates)
    assert not known.matches({**known.read(known.text), "first": "q"})


@pytest.mark.parametrize("seed", range(6))
def test_masterminds_posterior_equals_trying_every_code(seed):
    rng, feedback = random.Random(seed), mastermind_posterior.feedback
    secret, *guesses = ("".join(rng.choices("0123456789"[: 4 + seed], k=4)) for _ in range(5))
    known, left = mastermind_posterior.MastermindPosterior(), [f"{n:04}" for n in range(10000)]
    for guess in guesses:
        counts = feedback(guess, secret)
        known, left = known.after(guess, *counts), [code for code in left if feedback(guess, code) == counts]
        assert known.codes() == left
        assert list(map(set, known.candidates.values())) == [set(digits) for digits in zip(*left)]
    assert known.matches(known.read(known.text))
    assert not known.matches({**known.read(known.text), f"{guesses[0]} exact": "9"})


@pytest.mark.parametrize("env_class", [Wordle, Mastermind])
def test_the_coded_games_need_no_data_and_their_teachers_win(env_class):
    env, settings = env_class(env_class.Settings(data=None)), TrainSettings()
    splits = [{task["secret"] for task in env.tasks(split)} for split in ("train", "validation", "test")]
    assert min(map(len, splits)) > 40 and len(set.union(*splits)) == sum(map(len, splits))
    teacher = TeacherPlayer(settings, CharacterCounter())
    episodes = [asyncio.run(EpisodeRunner(env, teacher, settings, "warm-start", index).run()) for index in range(20)]
    assert sum(episode.success for episode in episodes) >= 19
    assert {turn.belief_correct for episode in episodes for turn in episode.turns[:-1]} == {True}
    assert env_class is Mastermind or {turn.action for e in episodes for turn in e.turns} <= splits[0]


@pytest.mark.parametrize(
    ("said", "verdict", "turns", "success", "marker"),
    [
        ("Goal reached", "<VALID>", 1, True, 1),
        ("GOAL REACHED.", "<NOTVALID>", 1, False, 1),
        ("Hm, no.", "<VALID>", 1, True, 0),
        ("Hm, no.", "<NOTVALID>", 3, False, 0),
        ("Hm, no.", "I would say valid", 3, False, 0),
    ],
)
def test_either_signal_stops_a_game_and_only_the_judge_wins_it(game, said, verdict, turns, success, marker):
    episode = moves(game("murder_mystery", "Ann", [said] * 3, [verdict] * 3), *["Goal reached"] * 3)
    assert (len(episode.turns), episode.success, episode.metrics["marker_success"]) == (turns, success, marker)
    assert episode.metrics["unread_verdicts"] == ("<" not in verdict)


def test_the_papers_recipes_play_on_until_the_marker(game):
    env = game("murder_mystery", "Ann", ["No.", "Goal reached", "No."], ["<VALID>"] * 3)
    env.settings = load_recipe("murder_mystery-paper").for_training().env_settings
    episode = moves(env, "a", "b", "c")
    assert (len(episode.turns), episode.success, episode.metrics["marker_success"]) == (2, True, 1)


def test_a_verdict_must_be_one_tag_at_the_start_of_a_line():
    said = ["<VALID>", "Answer: **<VALID>**", "So:\n<NOTVALID>", "It is not <VALID>", "<VALID> or <NOTVALID>", "VALID"]
    assert list(map(read_verdict, said)) == [True, True, False, None, None, None]


def test_what_simulator_and_judge_see_and_how_they_sample(game):
    replies = ["<think>It is an Otter.</think>YES.", "Yes, an Otter. Goal reached", "No"]
    env = game("twenty_questions", "Otter", replies, ["<NOTVALID>"] * 3)
    episode = moves(env, "Is it Alive?", "b", "c")
    assert [turn.observation for turn in episode.turns] == ["YES.", "Ask again.", "No"]
    assert episode.metrics["unusable_replies"] == 1 / 3
    (dialogue, simulated), (judged, judging) = env.simulator.calls[1], env.judge.calls[1]
    assert seen(dialogue) == "SIMULATE Otter\nis it alive?\n(It is Otter.)\nYES.\nb\n(It is Otter.)"
    assert seen(judged) == "JUDGE Otter\nb Verdict?"
    assert [(one.temperature, one.max_tokens) for one in (simulated, judging)] == [(0.7, 1000), (0, 100)]
    assert not any(word in seen(call.messages) for call in episode.calls for word in ("Otter", "NEVER SHOWN"))


def test_a_simulator_that_overflows_is_an_error_and_no_loss(game):
    episode = moves(game("guess_my_city", "Oslo", [PromptTooLong()], ["<NOTVALID>"]), "Is it cold?")
    assert episode.failed and "--simulator-model" in episode.error


def test_a_tested_secret_is_never_trained_on(game):
    env = game("wordle", "tiger")
    assert [*env.tasks("train"), *env.tasks("validation")] == [] and len(env.tasks("test")) == 1


@pytest.mark.skipif(not PAPRIKA.exists(), reason="PAPRIKA's files are not beside the repository")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [*zip(GAMES, [(6, 1515, 800), (12, 1000, 500), (20, 1499, 367), (20, 500, 185), (20, 628, 200), (20, 203, 50)])],
)
def test_paprikas_own_files(name, sizes):
    env_class = load_environment(name)
    env = env_class(env_class.Settings(data=PAPRIKA))
    played = env.start(env.draw("test", 0, 0), random.Random(0))
    assert (played.max_turns, len(env.tasks("train")) + len(env.tasks("validation")), len(env.tasks("test"))) == sizes
    assert not any(word in played.instructions for word in ("<Think>", "<Answer>", "ormat your", "{agent}"))
    assert len(played.instructions) > 100
