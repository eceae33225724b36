"""From rewards and grades to the advantage of each call."""

from collections import defaultdict
from collections.abc import Sequence
from math import isfinite
from statistics import fmean, stdev

from abbel_cli.core.metrics import fault_reward
from abbel_cli.core.records import Episode, Pair
from abbel_cli.core.settings import TrainSettings
from abbel_cli.grading.base import make_grader
from abbel_cli.learner.packing import TrainingSample
from abbel_cli.util.errors import UserError


def group_advantages(rewards: Sequence[float], scale: bool = True) -> list[float]:
    """Returns a group's advantages. Ties, and so a lone survivor, give exactly 0."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-6 if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


def grpo(group: list[Episode]) -> list[float]:
    return group_advantages([episode.reward or 0.0 for episode in group])


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """Returns the scored episodes, by group id."""
    groups = defaultdict(list)
    for episode in episodes:
        if not episode.failed:
            groups[episode.group].append(episode)
    return list(groups.values())


def assign_advantages(episodes: Sequence[Episode], settings: TrainSettings) -> None:
    """Sets each episode's advantage. It counts once in its group, however many calls it made; an outage gets none."""
    groups = groups_of(episodes)
    lowest = fault_reward(episode.reward for episode in episodes if episode.reward is not None)
    for episode in episodes:
        episode.reward = lowest if episode.end == "fault" else episode.reward
    mean_peak = fmean([episode.peak_belief_tokens for group in groups for episode in group] or [0])
    for group in groups:
        advantages = [float(value) for value in settings.advantage_function(group)]
        if len(advantages) != len(group) or not all(map(isfinite, advantages)):
            raise UserError(f"{settings.advantage} returned {advantages}; return a finite number for each episode.")
        for episode, advantage in zip(group, advantages):
            penalised = (episode.reward or 0) > 0 and episode.peak_belief_tokens > 0
            excess = episode.peak_belief_tokens - mean_peak if penalised else 0.0
            episode.advantage = advantage - settings.belief_penalty * excess
            for pair in episode.pairs:
                pair.advantages = pair_advantages(pair, settings)


def pair_advantages(pair: Pair, settings: TrainSettings) -> tuple[float, float]:
    if not pair.used:
        return 0.0, 0.0
    grader = make_grader(settings)
    weight = grader.weight if settings.grader_weight is None else settings.grader_weight
    grades = group_advantages([grade or 0.0 for grade in pair.grades], settings.pair_scaling == "std")
    first, second = (
        weight * (grade - settings.belief_penalty * excess) for grade, excess in zip(grades, grader.excess_tokens(pair))
    )
    return first, second


def training_samples(episodes: Sequence[Episode]) -> list[TrainingSample]:
    """Returns what is trained. A graded belief appears twice, and packing computes it once."""
    calls = []
    for episode in episodes:
        if episode.advantage is not None:
            calls += [(call, episode.advantage) for call in episode.calls]
            for pair in episode.pairs:
                calls += zip((episode.calls[pair.first], pair.second), pair.advantages) if pair.used else []
    return [TrainingSample(call.tokens, advantage) for call, advantage in calls if call.tokens]
