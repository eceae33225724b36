"""From rewards and grades to the advantage of each call."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import fsum, isfinite
from statistics import fmean, stdev

from abbel_cli.core.metrics import fault_reward
from abbel_cli.core.records import Call, Episode, Pair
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


def mean_baseline(group: list[Episode]) -> list[float]:
    """Returns each reward less the group's mean, not divided by the deviation, as in Dr. GRPO."""
    return group_advantages([episode.reward or 0.0 for episode in group], scale=False)


def is_tied(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group}) < 2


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
    if settings.refill_ties:  # Tied groups only fill what the others leave of the step.
        groups = sorted(groups, key=is_tied)[: settings.tasks_per_step]
    mean_peak = fmean([episode.peak_belief_tokens for group in groups for episode in group] or [0])
    for group in groups:
        by_turn = _advantages_by_turn(group, settings) if settings.discount else []
        for member, (episode, advantage) in enumerate(zip(group, _advantages(group, settings))):
            penalised = (episode.reward or 0) > 0 and episode.peak_belief_tokens > 0
            excess = episode.peak_belief_tokens - mean_peak if penalised else 0.0
            episode.advantage = advantage - settings.belief_penalty * excess
            for call in episode.calls if by_turn else ():  # A belief can only affect the turns after its own.
                turn = min(call.turn + (call.kind == "belief"), len(by_turn) - 1)
                call.advantage = by_turn[turn][member] - settings.belief_penalty * excess
            for pair in episode.pairs:
                pair.advantages = pair_advantages(pair, settings)


def _advantages(group: list[Episode], settings: TrainSettings) -> list[float]:
    advantages = [float(value) for value in settings.advantage_function(group)]
    if len(advantages) != len(group) or not all(map(isfinite, advantages)):
        raise UserError(f"{settings.advantage} returned {advantages}; return a finite number for each episode.")
    return advantages


def _advantages_by_turn(group: list[Episode], settings: TrainSettings) -> list[list[float]]:
    """Compares the group's returns from each turn on. An episode that has ended stands in with its last turn's."""
    returns = [_returns(episode, settings.discount or 1.0) for episode in group]
    return [
        _advantages(
            [e.model_copy(update={"reward": r[min(turn, len(r) - 1)]}) for e, r in zip(group, returns)], settings
        )
        for turn in range(max(map(len, returns)))
    ]


def _returns(episode: Episode, discount: float) -> list[float]:
    """Returns the discounted rewards from each turn on. The score's own reward belongs to the last turn."""
    rewards = [0.0 if episode.end == "fault" else turn.reward for turn in episode.turns] or [0.0]
    rewards[-1] += (episode.reward or 0.0) - fsum(rewards)
    return list(accumulate(reversed(rewards), lambda later, reward: reward + discount * later))[::-1]


def pair_advantages(pair: Pair, settings: TrainSettings) -> tuple[float, float]:
    if not pair.used:
        return 0.0, 0.0
    grader = make_grader(settings)
    weight = grader.weight if settings.grader_weight is None else settings.grader_weight
    scale = grader.scales_pairs and settings.pair_scaling == "std"
    grades = group_advantages([grade or 0.0 for grade in pair.grades], scale)
    first, second = (
        weight * (grade - settings.belief_penalty * excess) for grade, excess in zip(grades, grader.excess_tokens(pair))
    )
    return first, second


def training_samples(episodes: Sequence[Episode], settings: TrainSettings) -> list[TrainingSample]:
    """Returns what is trained. A graded belief appears twice, and packing computes it once."""
    units: list[list[tuple[Call, float]]] = []
    for episode in episodes:
        if episode.advantage is not None:
            units.append([(c, episode.advantage if c.advantage is None else c.advantage) for c in episode.calls])
            for pair in (pair for pair in episode.pairs if pair.used):
                units += [[member] for member in zip((episode.calls[pair.first], pair.second), pair.advantages)]
    grouped = [[TrainingSample(call.tokens, advantage) for call, advantage in unit if call.tokens] for unit in units]
    return _weighted([unit for unit in grouped if unit], settings)


def _weighted(units: list[list[TrainingSample]], settings: TrainSettings) -> list[TrainingSample]:
    """Turns the learner's mean over tokens into `--loss-mean`. A unit is an episode, or a belief of a pair."""
    sizes = [sum(sample.trained for sample in unit) for unit in units]
    mean = fmean(sizes or [0])
    weights = {
        "tokens": [1.0] * len(units),
        "episodes": [mean / size for size in sizes],
        "constant": [mean / (settings.max_reply_tokens or 1)] * len(units),
    }[settings.loss_mean]
    return [replace(sample, weight=weight) for unit, weight in zip(units, weights) for sample in unit]
