"""Every reported figure, from stored episodes alone. Imports without torch."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb, fsum, sqrt
from statistics import fmean, stdev
from typing import Any, get_args

from abbel_cli.core.records import End, Episode, Task, task_hash
from abbel_cli.util.numbers import percent
from abbel_cli.util.sequences import grouped

Figures = dict[str, float]
LEFT_TO_THE_FILES = (
    *("turns", "mean_turns", "peak_working_tokens", "prompt_tokens", "reply_tokens", "peak_belief_tokens"),
    *("cut_off_replies", "parse_failures", "invalid_actions"),
)
"""Figures that tables for people leave out."""
COSTS = ("peak_tokens", "total_tokens", "uncached_tokens")
PASS_AT = "pass@"


@dataclass(frozen=True, slots=True)
class EpisodeResult:
    """The numbers of one episode, so that its text need not stay in memory."""

    task: bytes
    end: End
    figures: Figures
    """Empty after an outage. One that it cannot have, such as a belief's length without beliefs, is absent."""
    env_metrics: tuple[str, ...] = ()
    error: str | None = None
    dropped_parameters: frozenset[str] = frozenset()

    @classmethod
    def of(cls, episode: Episode) -> "EpisodeResult":
        dropped = frozenset(name for call in episode.calls for name in call.dropped_parameters)
        figures = {} if episode.failed else _figures(episode)
        return cls(task_hash(episode.task), episode.end, figures, tuple(episode.metrics), episode.error, dropped)


def is_share(name: str) -> bool:
    return name.endswith(("success", "accuracy")) or name.startswith(PASS_AT)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def task_text(task: Task) -> str:
    """Returns a task's values in one line, with prose before ids and numbers."""
    texts = sorted(map(as_text, task.values()), key=lambda text: not re.search(r"\w \w", text))
    return " · ".join(text.strip('[]"') for text in texts)


def _figures(episode: Episode) -> Figures:
    calls, beliefs = episode.calls, [turn for turn in episode.turns if turn.belief is not None]
    working = episode.peak_content_tokens
    figures = {
        **{name: value for name, value in episode.metrics.items() if name.removeprefix("end_") not in get_args(End)},
        "reward": episode.reward or 0.0,
        "success": float(episode.success),
        "turns": sum(turn.valid for turn in episode.turns),
        "peak_tokens": episode.peak_tokens,
        "peak_working_tokens": max(episode.peak_tokens - episode.fixed_tokens, 0) if working is None else working,
        "prompt_tokens": sum(call.prompt_tokens for call in calls),
        "reply_tokens": sum(call.reply_tokens for call in calls),
    }
    figures["total_tokens"] = figures["prompt_tokens"] + figures["reply_tokens"]
    if actions := [turn for turn in episode.turns if turn.action is not None]:
        figures["invalid_actions"] = fmean(not turn.valid for turn in actions)
    if (uncached := episode.uncached_tokens) is not None:
        figures["uncached_tokens"] = uncached
    if calls:
        figures["cut_off_replies"] = sum(call.cut_off for call in calls) / len(calls)
        figures["parse_failures"] = sum(not call.parsed for call in calls) / len(calls)
    if beliefs:
        figures["belief_tokens"] = fmean(turn.belief_tokens for turn in beliefs)
        figures["peak_belief_tokens"] = episode.peak_belief_tokens
    if any(turn.belief_correct is not None for turn in beliefs):
        figures["belief_accuracy"] = fmean(bool(turn.belief_correct) for turn in beliefs)
    return figures


def fault_reward(rewards: Iterable[float]) -> float:
    """Returns what an episode earns when the user's code failed in it: the lowest of the others, and at most 0."""
    return min([0.0, *rewards])


def settled(results: Sequence[EpisodeResult]) -> list[EpisodeResult]:
    """Returns one row's results, with the figures that depend on its other episodes filled in or taken out."""
    lowest = fault_reward(one.figures["reward"] for one in results if one.figures)
    # The environment's own figures are unknown after a fault, and a mean over the other episodes could flatter.
    has_faults = any(one.end == "fault" for one in results)
    unknown = {name for one in results for name in one.env_metrics if has_faults} - {"reward", "success", "api_cost"}
    # Where most beliefs are in the teacher's notation, the rest are wrong. Otherwise accuracy says nothing.
    readable, believing = (sum(name in one.figures for one in results) for name in ("belief_accuracy", "belief_tokens"))
    unknown |= set() if 2 * readable >= believing else {"belief_accuracy"}
    # Older episodes do not record this cost, and a mean over the others would stand for too few.
    unknown |= {"uncached_tokens" for one in results if one.figures and "uncached_tokens" not in one.figures}

    def figures(one: EpisodeResult) -> Figures:
        filled = {"belief_accuracy": 0.0, **one.figures} if "belief_tokens" in one.figures else one.figures
        filled = {**filled, "reward": lowest} if one.end == "fault" else filled
        return {name: value for name, value in filled.items() if name not in unknown}

    return [replace(one, figures=figures(one)) for one in results]


def mean_and_sem(values: Sequence[float], tasks: Sequence[Hashable] | None = None) -> tuple[float, float]:
    """Returns the mean and its standard error, which is 0 for a single value.

    Values of one task are one cluster, so that repeats of a task do not shrink the error. With a single task, the
    error is over its episodes.
    """
    mean, clusters = fmean(values), defaultdict[Hashable, float](float)
    for task, value in zip(tasks or (), values):
        clusters[task] += value - mean
    if 1 < len(clusters) < len(values):
        squares = fsum(total**2 for total in clusters.values())
        return mean, sqrt(squares * len(clusters) / (len(clusters) - 1)) / len(values)
    return mean, stdev(values) / sqrt(len(values)) if len(values) > 1 else 0.0


def pass_at_k(results: Iterable[EpisodeResult]) -> dict[str, dict[bytes, float]]:
    """Returns each task's chance of a success in k tries, by the unbiased estimate 1 - C(failures, k) / C(tries, k).

    k takes the powers of two below the fewest tries that any task had, and that number itself.
    """
    tasks = grouped((one for one in results if one.figures), lambda one: one.task)
    failures = {task: sum(not one.figures.get("success") for one in tries) for task, tries in tasks.items()}
    fewest = min(map(len, tasks.values()), default=0)
    return {
        f"{PASS_AT}{k}": {task: 1 - comb(failures[task], k) / comb(len(tries), k) for task, tries in tasks.items()}
        for k in range(2, fewest + 1)
        if k == fewest or k.bit_count() == 1
    }


def counts(results: Sequence[EpisodeResult]) -> dict[str, int]:
    tasks = {one.task for one in results if one.figures}
    return {"episodes": len(results), "errors": sum(not one.figures for one in results), "tasks": len(tasks)}


def endings(results: Sequence[EpisodeResult]) -> dict[str, Any]:
    """Returns the share of episodes that ended each way, and any parameters that their server rejected."""
    ends = Counter(one.end for one in results)
    dropped = sorted({name for one in results for name in one.dropped_parameters})
    shares = {f"end_{end}": ends[end] / max(len(results), 1) for end in get_args(End)}
    return {**shares, **({"dropped_parameters": " ".join(dropped)} if dropped else {})}


def figure_names(results: Iterable[EpisodeResult]) -> list[str]:
    """Returns the figures of a row in their order: the scores, the costs, and the rest by name."""
    found = {name for one in results for name in one.figures}
    costs = [name for name in COSTS if name in found]
    return list(dict.fromkeys(["reward", "success", "peak_tokens", *costs, *sorted(found)]))


def summarize(results: Iterable[EpisodeResult]) -> dict[str, Any]:
    """Returns a row's means and standard errors. Only an outage leaves an episode out."""
    row = settled(list(results))
    summary: dict[str, Any] = dict(counts(row))
    for name in figure_names(row):
        having = [one for one in row if name in one.figures]
        values, tasks = [one.figures[name] for one in having], [one.task for one in having]
        summary[name], summary[f"{name}_sem"] = mean_and_sem(values, tasks) if values else (None, None)
    for name, chances in pass_at_k(row).items():
        summary[name], summary[f"{name}_sem"] = mean_and_sem(list(chances.values()))
    return summary | endings(row)


def apart_from(varied: Collection[str], figures: Mapping[str, Any]) -> dict[str, Any]:
    """Prefixes `mean_` to each figure that has a varied setting's name, such as `turns`, so that a row holds both."""
    return {f"mean_{name}" if name.removesuffix("_sem") in varied else name: value for name, value in figures.items()}


def means(episodes: Iterable[Episode]) -> dict[str, Any]:
    summary = summarize(map(EpisodeResult.of, episodes))
    return {
        name: value for name, value in summary.items() if not name.endswith("_sem") and not name.startswith(PASS_AT)
    }


def step_metrics(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Returns what a training step's episodes show."""
    rewards: dict[int | None, set[float | None]] = defaultdict(set)
    for episode in episodes:
        rewards[episode.group] |= set() if episode.failed else {episode.reward}
    calls = [call for episode in episodes for call in episode.calls]
    metrics: dict[str, Any] = {
        **means(episodes),
        "tied_groups": fmean(len(distinct) < 2 for distinct in rewards.values()),
        "cut_off_replies": fmean([call.cut_off for call in calls] or [0]),
        "parse_failures": fmean([not call.parsed for call in calls] or [0]),
    }
    if pairs := [pair for episode in episodes for pair in episode.pairs]:
        grades = [pair.grades[0] for pair in pairs if pair.grades[0] is not None]
        beliefs = sum(turn.belief is not None for episode in episodes for turn in episode.turns)
        metrics |= {
            "pairs": len(pairs),
            "pairs_used": sum(pair.used for pair in pairs) / beliefs,
            "pairs_abstained": sum(not pair.used for pair in pairs),
            "pairs_tied": fmean([pair.grades[0] == pair.grades[1] for pair in pairs if pair.used] or [0]),
            "grade": fmean(grades) if grades else None,
        }
    return metrics


def ended(row: Mapping[str, Any]) -> str:
    """Returns how a row's episodes ended, in words, with the commonest way first."""
    shares = sorted(((row.get(f"end_{end}") or 0, end) for end in get_args(End)), reverse=True)
    return ", ".join(f"{percent(share, 0)} {end.replace('_', ' ')}" for share, end in shares if share)
