import random
from statistics import fmean, stdev

import pytest

from abbel_cli import Episode, ServiceError, Turn
from abbel_cli.core.diagnosis import diagnose
from abbel_cli.core.metrics import EpisodeResult, mean_and_sem, summarize
from abbel_cli.core.settings import TrainSettings
from abbel_cli.training.advantages import assign_advantages
from tests.support.scripted import FixedLock, act, play


def played(task, reward, end="finished", **fields):
    return Episode(env="e", mode="abbel", task={"n": task}, reward=reward, success=reward == 1, end=end, **fields)


def row(episodes):
    return summarize(map(EpisodeResult.of, episodes))


def test_repeating_tasks_does_not_shrink_the_error():
    once, often = (row([played(task, task % 2) for task in range(4)] * times) for times in (1, 32))
    assert often["tasks"] == 4 and often["success_sem"] == pytest.approx(once["success_sem"])
    assert once["success_sem"] == pytest.approx(stdev([0, 1, 0, 1]) / 2)


def test_the_clustered_error_is_the_spread_of_simulated_evaluations():
    rng, results = random.Random(0), []
    for _ in range(400):
        skills = [rng.random() for _ in range(20)]
        tasks = [index % 20 for index in range(90)]
        results.append(mean_and_sem([float(rng.random() < skills[task]) for task in tasks], tasks))
    assert fmean(sem for _, sem in results) == pytest.approx(stdev(mean for mean, _ in results), rel=0.1)


@pytest.mark.parametrize(("error", "end"), [(KeyError("mine"), "fault"), (ServiceError("down"), "error")])
def test_only_an_outage_is_an_error(error, end):
    class Broken(FixedLock):
        def start(self, task, rng):
            raise error

    episode = play([act("472")], Broken(Broken.Settings()))
    assert episode.end == end and str(error) in episode.error


def test_a_fault_never_raises_a_score_and_an_outage_is_left_out():
    scored = [played(0, 1, metrics={"regret": 1}), played(1, -1, metrics={"regret": 9})]
    faulty, out = (row([*scored, played(2, None, end)]) for end in ("fault", "error"))
    assert (faulty["reward"], faulty["success"], faulty["errors"]) == (-1 / 3, 1 / 3, 0) and "regret" not in faulty
    assert (out["reward"], out["success"], out["errors"], out["regret"]) == (0, 0.5, 1, 5)
    assert "fault" in diagnose([faulty])["end_fault"] and not diagnose([out])


def test_training_does_not_reward_a_fault():
    group = [played(0, -1, group=0), played(0, 0.5, group=0), played(0, None, "fault", group=0)]
    assign_advantages(group, TrainSettings())
    assert group[2].advantage == group[0].advantage < 0


def test_a_belief_outside_the_notation_is_wrong_where_others_are_in_it():
    turns = [Turn(action="", observation="", belief="b", belief_correct=correct) for correct in (True, True, None)]
    assert row(played(n, 1, turns=[turn]) for n, turn in enumerate(turns))["belief_accuracy"] == pytest.approx(2 / 3)


def test_a_table_shows_how_episodes_ended_and_names_the_flag(abbel, tiny):
    result = abbel("eval", "demo", "--model", tiny().folder, "--episodes", 2, "--max-prompt-tokens", 5)
    assert "100% overflow" in result.out and "--max-prompt-tokens" in result.err
