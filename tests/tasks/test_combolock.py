import asyncio
import itertools
import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.core.settings import TrainSettings
from abbel_cli.tasks.lock import ComboLock, LockPosterior, feedback, read_guess
from tests.support.scripted import CharacterCounter

DIGITS = "0123456789"


@pytest.mark.parametrize(
    "text", ["123", "1 2 3", "['1','2','3']", '["1", "2", "3"]', "[1, 2, 3]", "1-2-3", "(1,2,3).", "**123**"]
)
def test_reasonable_spellings_of_a_guess(text):
    assert read_guess(text, DIGITS, 3) == "123"


@pytest.mark.parametrize("text", ["12", "1234", "112", "12a", "1 2 3 or 4 5 6", "x123", ""])
def test_illegal_guesses(text):
    assert read_guess(text, DIGITS, 3) is None


@pytest.mark.parametrize(
    ("text", "vocab", "code"),
    [
        ("Q A W", "qawsed", "qaw"),
        ("aAb", "aAbB", "aAb"),
        ("[',', '!', '[']", ",![]'", ",!["),
        ("! , [", ",![]'", "!,["),
        ("é ü ß", "éüßa", "éüß"),
    ],
)
def test_other_vocabularies(text, vocab, code):
    assert read_guess(text, vocab, 3) == code


def test_the_example_leaves_one_code():
    assert feedback("427", "472") == ["correct", "elsewhere", "elsewhere"]
    assert LockPosterior(DIGITS, [DIGITS] * 3).after("427", feedback("427", "472")).text == "first:4\nsecond:7\nthird:2"


@given(st.integers(1, 4), st.integers(0, 3), st.integers(0, 4), st.randoms(use_true_random=False))
def test_the_posterior_is_the_set_of_codes_that_fit(length, spare, guesses, rng):
    vocab = "abcdefg"[: length + spare]
    codes = every = ["".join(code) for code in itertools.permutations(vocab, length)]
    secret, known = rng.choice(codes), LockPosterior(vocab, [vocab] * length)
    for guess in rng.choices(every, k=guesses):
        known = known.after(guess, feedback(guess, secret))
        codes = [code for code in codes if feedback(guess, code) == feedback(guess, secret)]
    assert [set(slot) for slot in known.slots] == [set(column) for column in zip(*codes)]
    assert codes == [c for c in every if all(map(str.__contains__, known.slots, c)) and set(known.required) <= set(c)]
    assert known.sample(rng) in codes
    assert known.matches(known.read(known.text))


def test_a_belief_matches_when_it_allows_the_same_codes():
    known = LockPosterior(DIGITS, ["4", "0123", "0123"])
    assert known.matches(known.read("First: 4\nsecond: 0, 1, 2, 3, 4\nthird:3210"))
    assert not known.matches(known.read("first:4\nsecond:012\nthird:0123"))
    assert not known.matches(known.read("first:4\nsecond:0123\nthird:0123\nhas:9"))
    assert known.read("first:4\nsecond:unknown\nthird:0123") is None
    assert known.read("first:4\nsecond:0123") is None


def teach(episodes, mode="abbel", **lock):
    settings, env = TrainSettings(mode=mode), ComboLock(ComboLock.Settings(**lock))
    teacher = TeacherPlayer(settings, CharacterCounter())
    return [asyncio.run(EpisodeRunner(env, teacher, settings, "test", index).run()) for index in range(episodes)]


def test_the_teacher_plays_like_a_random_consistent_guesser():
    episodes = teach(720)
    assert len({episode.task["secret"] for episode in episodes}) == 720
    assert all(episode.success for episode in episodes)
    assert fmean(episode.metrics["regret"] for episode in episodes) == pytest.approx(4.70, abs=0.15)
    assert all(turn.belief_correct for episode in episodes for turn in episode.turns[:-1])


@pytest.mark.parametrize("mode", ["abbel", "full", "full-beliefs", "both", "mem1"])
def test_the_teacher_opens_a_lock_too_large_to_list_in_every_mode(mode):
    assert teach(1, mode, vocab="abcdefghijklmnopqrstuvwxyz", length=12, max_attempts=40)[0].success


def test_the_teachers_guess_depends_on_its_belief_alone():
    start = LockPosterior(DIGITS, [DIGITS] * 3)
    one, other = (
        start.after(a, feedback(a, "472")).after(b, feedback(b, "472")) for a, b in [("135", "247"), ("247", "135")]
    )
    assert one.text == other.text and one.sample(random.Random(1)) == other.sample(random.Random(1))
