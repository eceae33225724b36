"""Every reported figure, from stored episodes alone. Imports without torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from math import sqrt
from statistics import fmean, stdev
from typing import Any, get_args

from abbel_cli.agent.records import End, Episode

Figures = dict[str, float]
LEFT_TO_THE_FILES = ("turns", "peak_working_tokens", "prompt_tokens", "reply_tokens", "peak_belief_tokens")
"""Figures that tables for people leave out."""


def is_share(name: str) -> bool:
    return name.endswith(("success", "accuracy"))


def episode_figures(episode: Episode) -> Figures:
    """One episode's numbers. A figure that it cannot have, such as a belief's length without beliefs, is absent."""
    if episode.failed:
        return {}
    calls, beliefs = episode.calls, [turn for turn in episode.turns if turn.belief is not None]
    figures = {
        **episode.metrics,
        "reward": episode.reward or 0.0,
        "success": float(episode.success),
        "turns": sum(turn.valid for turn in episode.turns),
        "peak_tokens": episode.peak_tokens,
        "peak_working_tokens": max(episode.peak_tokens - episode.fixed_tokens, 0),
        "prompt_tokens": sum(call.prompt_tokens for call in calls),
        "reply_tokens": sum(call.reply_tokens for call in calls),
    }
    if beliefs:
        figures["belief_tokens"] = fmean(turn.belief_tokens for turn in beliefs)
        figures["peak_belief_tokens"] = episode.peak_belief_tokens
    # Once an episode's beliefs are in the teacher's notation, one that is not is wrong, rather than unknown.
    if any(turn.belief_correct is not None for turn in beliefs):
        figures["belief_accuracy"] = fmean(bool(turn.belief_correct) for turn in beliefs)
    return figures


def drop_rare_accuracy(figures: Sequence[Figures]) -> None:
    """Where most episodes' beliefs cannot be read, the accuracy of the few that can says nothing of the model."""
    if 2 * sum("belief_accuracy" in one for one in figures) < sum("belief_tokens" in one for one in figures):
        for one in figures:
            one.pop("belief_accuracy", None)


def mean_and_sem(values: Sequence[float]) -> tuple[float, float]:
    """The standard error uses the sample deviation, and is 0 for a single value."""
    return fmean(values), stdev(values) / sqrt(len(values)) if len(values) > 1 else 0.0


def summarize(figures: Iterable[Mapping[str, float]]) -> dict[str, Any]:
    """Means and standard errors. An episode without figures is an infrastructure error, counted and left out."""
    columns: dict[str, list[float]] = defaultdict(list)
    summary: dict[str, Any] = {"episodes": 0, "errors": 0}
    drop_rare_accuracy(copies := [dict(one) for one in figures])
    for one in copies:
        summary["episodes"] += 1
        summary["errors"] += not one
        for name, value in one.items():
            columns[name].append(value)
    for name in dict.fromkeys(["reward", "success", "peak_tokens", *sorted(columns)]):
        summary[name], summary[f"{name}_sem"] = mean_and_sem(columns[name]) if columns[name] else (None, None)
    return summary


def means(episodes: Iterable[Episode]) -> dict[str, Any]:
    summary = summarize(map(episode_figures, episodes))
    return {name: value for name, value in summary.items() if not name.endswith("_sem")}


def step_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """What a training step's episodes show."""
    rewards: dict[int | None, set[float | None]] = defaultdict(set)
    for episode in episodes:
        rewards[episode.group] |= set() if episode.failed else {episode.reward}
    calls = [call for episode in episodes for call in episode.calls]
    metrics: dict[str, Any] = {
        **means(episodes),
        "tied_groups": fmean(len(distinct) < 2 for distinct in rewards.values()),
        "cut_off_replies": fmean([call.cut_off for call in calls] or [0]),
        "parse_failures": fmean([not call.parsed for call in calls] or [0]),
        **{f"end_{end}": fmean(episode.end == end for episode in episodes) for end in get_args(End)},
    }
    if pairs := [pair for episode in episodes for pair in episode.pairs]:
        grades = [pair.grades[0] for pair in pairs if pair.grades[0] is not None]
        beliefs = sum(turn.belief is not None for episode in episodes for turn in episode.turns)
        metrics |= {
            "pairs": len(pairs),
            "pairs_used": sum(pair.used for pair in pairs) / beliefs,
            "pairs_abstained": sum(not pair.used for pair in pairs),
            "pairs_tied": fmean(pair.grades[0] == pair.grades[1] for pair in pairs),
            "grade": fmean(grades) if grades else None,
        }
    return metrics
