"""The figures of tokens, turn by turn, at each setting's last step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from abbel_cli.reporting.charts import Chart, Panel, Series, chart
from abbel_cli.reporting.results import Point, Replicate, TaskSet
from abbel_cli.util.sequences import grouped

_SECTION = "Tokens by turn"
_CURVES = {
    "context": ("Context tokens", "The turn's longest prompt."),
    "belief": ("Belief tokens", "The belief written after the turn."),
    "memory": ("Peak memory", "The turn's larger call: context, reasoning and reply, without instructions and task."),
    "total": ("Total tokens", "As peak memory, but summed over the turn's calls."),
    "reasoning": ("Reasoning tokens", "Summed over the turn's calls."),
    "action_reasoning": ("Reasoning tokens of actions", "In the action call."),
    "belief_reasoning": ("Reasoning tokens of beliefs", "In the belief call."),
}


def token_charts(task_sets: Sequence[TaskSet]) -> Iterator[Chart]:
    for name, (title, caption) in _CURVES.items():
        yield chart(f"{name}_by_turn", _SECTION, title, caption, (_by_turn(task_set, name) for task_set in task_sets))
    panels = [_against_history(task_set) for task_set in task_sets]
    if len({task_set.env for task_set, panel in zip(task_sets, panels) if panel}) > 1:
        panels.append(_ratios(task_sets))
    caption = "Each belief, and dotted, the history of the same episodes, whose tokens are estimated from characters."
    yield chart("belief_against_history", _SECTION, "Belief against history", caption, panels)


def _series(point: Point, name: str) -> Series:
    return Series(point.label, dict(point.curve(name).items()))


def _by_turn(task_set: TaskSet, name: str) -> Panel | None:
    series = [_series(point, name) for point in task_set.last()]
    series = [one for one in series if any(estimate.mean for estimate in one.points.values())]
    if all(len(one.points) < 2 for one in series):
        return None
    return Panel(task_set.title, "turn", "tokens", series, from_zero=True)


def _believers(task_set: TaskSet) -> list[Point]:
    return [point for point in task_set.last() if not point.first.keeps_history]


def _against_history(task_set: TaskSet) -> Panel | None:
    points = _believers(task_set)
    histories = [replace(_series(point, "history"), role="history") for point in points]
    series = [*(_series(point, "belief") for point in points), *histories]
    several = any(len(history.points) > 1 for history in histories)
    return Panel(task_set.title, "turn", "tokens", series, from_zero=True) if several else None


def _ratios(task_sets: Sequence[TaskSet]) -> Panel:
    settings = grouped((point for task_set in task_sets for point in _believers(task_set)), lambda point: point.label)
    series = [_series(_merged(label, points), "belief_ratio") for label, points in settings.items()]
    return Panel("all together", "turn", "belief ÷ history", series, from_zero=True)


def _merged(label: str, points: Sequence[Point]) -> Point:
    """Returns the episodes of several points as one, still told apart by seed."""
    merged = Point(label, points[0].first)
    for replicate in (replicate for point in points for replicate in point.replicates.values()):
        episodes = merged.replicates.setdefault(replicate.seed, Replicate(replicate.seed)).episodes
        for one in replicate.episodes.values():
            episodes[0, len(episodes), one.result.task] = one
    return merged
