import pytest
from hypothesis import given
from hypothesis import strategies as st

from abbel_cli.core.components import build_settings
from abbel_cli.core.records import Call, Episode, Pair, Tokens, Turn
from abbel_cli.core.settings import TrainSettings
from abbel_cli.training.advantages import assign_advantages, pair_advantages, training_samples

R = 0.70710678


def call(trained=True):
    tokens = Tokens([1], [2], [0.0]) if trained else None
    return Call(kind="belief", turn=0, messages=[], reply="", prompt_tokens=1, reply_tokens=1, tokens=tokens)


def episode(group, reward, calls=1, peak=0, pairs=()):
    turns = [Turn(action="a", observation="o", belief="b", belief_tokens=size) for size in (peak // 2, peak) if peak]
    end = "error" if reward is None else "finished"
    return Episode(
        env="e",
        mode="abbel",
        task={},
        group=group,
        reward=reward,
        end=end,
        turns=turns,
        calls=[call()] * calls,
        pairs=pairs,
    )


def pair(first, second, lengths=(10, 10)):
    return Pair(turn=0, first=0, second=call(), second_belief="b", belief_tokens=lengths, grades=(first, second))


def advantages(episodes, **settings):
    assign_advantages(episodes, build_settings(TrainSettings, **settings))
    return [episode.advantage for episode in episodes]


def test_each_episode_counts_once_however_many_calls_it_made():
    assert advantages([episode(0, 1, calls=23), episode(0, -1)]) == pytest.approx([R, -R], abs=1e-5)
    assert advantages([episode(0, 1, calls=9), episode(0, 2), episode(0, 3)]) == pytest.approx([-1, 0, 1], abs=1e-5)


@given(st.lists(st.tuples(st.integers(0, 3), st.floats(-5, 5)), min_size=1), st.randoms(use_true_random=False))
def test_groups_go_by_id_and_not_by_order(scores, rng):
    episodes = [episode(*score) for score in scores]
    before = advantages(episodes)
    advantages(rng.sample(episodes, len(episodes)))
    assert [e.advantage for e in episodes] == before
    assert sum(e.advantage for e in episodes if e.group == scores[0][0]) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("reward", [0.2, 0.35, 0.1])
@pytest.mark.parametrize("size", [1, 2, 3, 7])
def test_ties_give_exactly_zero(reward, size):
    assert advantages([episode(0, reward) for _ in range(size)]) == [0] * size


def test_a_failed_episode_is_left_out_of_its_group_and_of_training():
    episodes = [episode(0, None, calls=5), episode(0, 1), episode(1, None), episode(1, 0), episode(1, 1)]
    assert advantages(episodes) == pytest.approx([None, 0, None, -R, R], abs=1e-5)
    assert len(training_samples(episodes, TrainSettings())) == 3


def test_the_peak_penalty_follows_normalisation_and_spares_failures_and_episodes_without_beliefs():
    episodes = [episode(0, 1, peak=80), episode(0, -1, peak=100), episode(1, 1, peak=20), episode(1, 1)]
    assert advantages(episodes, belief_penalty=0.01) == pytest.approx([R - 0.3, -R, 0.3, 0], abs=1e-5)


@pytest.mark.parametrize("grader", ["domain", "reconstruction", "outcome"])
def test_grading_keeps_the_peak_penalty_and_trains_the_first_belief_twice(grader):
    episodes = [episode(0, 1, peak=80, pairs=[pair(0, 1), pair(1, None)]), episode(0, 1, peak=20)]
    advantages(episodes, belief_penalty=0.01, grader=grader, grader_weight=3)
    assert [row.advantage for row in training_samples(episodes, TrainSettings())] == pytest.approx(
        [-0.3, -3 * R, 3 * R, 0.3], abs=1e-5
    )


LONG = {"grader": "reconstruction", "belief_penalty": 0.01, "grader_weight": 5}


@pytest.mark.parametrize(
    ("graded", "settings", "expected"),
    [
        (pair(1, 0), {"grader": "domain"}, (2 * R, -2 * R)),
        (pair(1, 1), {"grader": "domain"}, (0, 0)),
        (pair(None, 1), {"grader": "domain"}, (0, 0)),
        (pair(-1.0, -1.4), {"grader": "reconstruction"}, (R, -R)),
        (pair(-1.0, -1.4), {"grader": "reconstruction", "pair_scaling": "none", "grader_weight": 5}, (1, -1)),
        (pair(0.3, 0.9), {"grader": "outcome", "pair_scaling": "none"}, (-0.3, 0.3)),
        (pair(-1, -1, (260, 220)), LONG, (-1, 1)),
        (pair(-1, -2, (210, 510)), LONG, (5 * R + 3.5, -5 * R - 3.5)),
        (pair(-1, -1, (210, 510)), {**LONG, "pair_penalty_cap": None}, (7.5, -7.5)),
        (pair(-1, -1, (250, 250)), LONG, (-1, -1)),
        (pair(-1, -1, (200, 500)), LONG, (0, 0)),
        (pair(1, 1, (260, 220)), {**LONG, "grader": "domain"}, (0, 0)),
    ],
)
def test_pair_advantages_worked_out_by_hand(graded, settings, expected):
    assert pair_advantages(graded, build_settings(TrainSettings, **settings)) == pytest.approx(expected, abs=1e-4)


def test_calls_without_tokens_are_not_trained():
    frozen = episode(0, 1)
    frozen.calls.append(call(trained=False))
    advantages([frozen])
    assert len(training_samples([frozen], TrainSettings())) == 1
