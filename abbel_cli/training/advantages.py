"""From rewards and grades to the advantage of each call."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, stdev

from abbel_cli.agent.records import Episode, Pair
from abbel_cli.evaluation.metrics import fault_reward
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.packing import Row


def centred(rewards: Sequence[float], scale: bool = True) -> list[float]:
    """A group's advantages. Ties, and so a lone survivor, give exactly 0."""
    if min(rewards) == max(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-6 if scale else 1.0
    return [(reward - mean) / spread for reward in rewards]


def groups_of(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """The scored episodes, by group id."""
    groups = defaultdict(list)
    for episode in episodes:
        if not episode.failed:
            groups[episode.group].append(episode)
    return list(groups.values())


def assign_advantages(episodes: Sequence[Episode], settings: TrainSettings) -> None:
    """Each episode counts once in its group, however many calls it made. One that failed gets none."""
    groups = groups_of(episodes)
    lowest = fault_reward(episode.reward for episode in episodes if episode.reward is not None)
    for episode in episodes:
        episode.reward = lowest if episode.end == "fault" else episode.reward
    mean_peak = fmean([episode.peak_belief_tokens for group in groups for episode in group] or [0])
    for group in groups:
        rewards = [episode.reward or 0.0 for episode in group]
        for episode, reward, advantage in zip(group, rewards, centred(rewards)):
            penalised = reward > 0 and episode.peak_belief_tokens > 0
            excess = episode.peak_belief_tokens - mean_peak if penalised else 0.0
            episode.advantage = advantage - settings.belief_penalty * excess
            for pair in episode.pairs:
                pair.advantages = pair_advantages(pair, settings)


def pair_advantages(pair: Pair, settings: TrainSettings) -> tuple[float, float]:
    if not pair.used:
        return 0.0, 0.0
    grades = centred([grade or 0.0 for grade in pair.grades], settings.pair_scaling == "std")
    first, second = (
        settings.pair_weight * (grade - settings.belief_penalty * excess)
        for grade, excess in zip(grades, _pair_excess(pair, settings))
    )
    return first, second


def _pair_excess(pair: Pair, settings: TrainSettings) -> tuple[float, float]:
    """Reconstruction rewards a belief for holding more, so long pairs are held back by their length."""
    first, second = pair.belief_tokens
    if settings.grader != "reconstruction" or min(first, second) <= settings.pair_penalty_above:
        return 0.0, 0.0
    if first == second:
        return settings.pair_penalty_tie, settings.pair_penalty_tie
    cap = float("inf") if settings.pair_penalty_cap is None else settings.pair_penalty_cap
    excess = max(-cap, min(cap, (first - second) / 2))
    return excess, -excess


def rows_of(episodes: Sequence[Episode]) -> list[Row]:
    """What is trained. A graded belief appears twice, and packing computes it once."""
    calls = []
    for episode in episodes:
        if episode.advantage is not None:
            calls += [(call, episode.advantage) for call in episode.calls]
            for pair in episode.pairs:
                calls += zip((episode.calls[pair.first], pair.second), pair.advantages) if pair.used else []
    return [Row(call.tokens, advantage) for call, advantage in calls if call.tokens]
