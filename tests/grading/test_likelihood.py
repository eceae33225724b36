import asyncio
import math
from statistics import fmean

import pytest

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.components import build_settings
from abbel_cli.core.metrics import step_metrics
from abbel_cli.core.records import Pair
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.launch import open_helper
from abbel_cli.grading import pairs
from abbel_cli.grading.base import make_grader
from abbel_cli.grading.pairs import PairGrading
from abbel_cli.training.advantages import pair_advantages
from abbel_cli.training.rollouts import play_together
from tests.support.models import cpu, plain_logprobs, stock
from tests.support.scripted import FixedLock, ScriptedEngine, act, believe

PROMPTS = {"system": "", "action": "{belief}? {hint}"}


def test_a_grade_is_the_mean_probability_of_the_right_answers_tokens(tiny):
    """A script plays the episode, and a real model scores the answer after each of its beliefs."""
    settings = build_settings(TrainSettings, grader="likelihood", prompts=PROMPTS)
    beliefs, guesses = iter(["four", "nine"]), iter(["135", "472"])
    script = ScriptedEngine(
        lambda messages, _: (
            believe(next(beliefs)) if "previous belief" in messages[-1]["content"] else act(next(guesses))
        )
    )
    with open_helper(tiny(), cpu()) as engine:
        grading, env = PairGrading(make_grader(settings), engine, settings), FixedLock(FixedLock.Settings())
        play = EpisodeRunner(env, ModelPlayer(script, settings), settings, "train", 0, observer=grading)
        (pair,) = asyncio.run(play.run()).pairs
    chat = engine.counter

    def expected(belief):
        prompt = chat.render([{"role": "user", "content": f"{belief}? {play.game.answer_hint()}"}])
        before, scored = chat.encode(prompt + "<action>"), [*chat.encode("472</action>"), chat.end_of_turn]
        return fmean(map(math.exp, plain_logprobs(stock(tiny().folder), before, scored, 1.0)))

    assert pair.grades == pytest.approx((expected("four"), expected("nine")), rel=1e-3)
    assert pair.grades[0] != pair.grades[1]


def test_beliefs_that_nearly_tie_get_nearly_no_advantage():
    settings = build_settings(TrainSettings, grader="likelihood")
    close, clear = (Pair.model_construct(grades=grades) for grades in [(0.002, 0.001), (0.1, 0.9)])
    assert pair_advantages(close, settings) == pytest.approx((0.008, -0.008))
    assert pair_advantages(clear, settings) == pytest.approx((-6.4, 6.4))


class Unlabelled(FixedLock):
    """Its games name no right answer, and the second of them cannot start."""

    started = 0

    def start(self, task, rng):
        self.started += 1
        game = super().start(task, rng) if self.started != 2 else 1 / 0
        game.reference = None
        return game


@pytest.mark.parametrize(("last_guess", "scored"), [("472", {"472"}), ("689", set())])
def test_without_a_right_answer_a_success_in_the_group_gives_one(monkeypatch, last_guess, scored):
    settings, answers, group = build_settings(TrainSettings, grader="likelihood"), set(), []
    env = Unlabelled(Unlabelled.Settings(max_attempts=2))

    async def score_answer(engine, play, belief, answer):
        answers.add(answer)
        return [-1.0]

    def member(*guesses):
        left = iter(guesses)
        script = ScriptedEngine(lambda m, _: believe("b") if "previous belief" in m[-1]["content"] else act(next(left)))
        script.score = None
        grading = PairGrading(make_grader(settings), script, settings, group)
        return EpisodeRunner(env, ModelPlayer(script, settings), settings, "train", 0, observer=grading)

    monkeypatch.setattr(pairs, "_score_answer", score_answer)
    failed, _, last = asyncio.run(play_together([member("135", "135"), member(), member("135", last_guess)]))
    assert answers == scored and [pair.used for pair in failed.pairs + last.pairs] == [bool(scored)] * 2
    assert step_metrics([failed, last])["pairs_tied"] == bool(scored)  # A pair without grades is no tie.
