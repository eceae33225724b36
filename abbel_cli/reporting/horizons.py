"""Success against the horizon, and against what it costs in tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from abbel_cli.core.metrics import COSTS, is_share
from abbel_cli.reporting.charts import Chart, Panel, ScatterSeries, Series, chart, words
from abbel_cli.reporting.results import Point, TaskSet
from abbel_cli.reporting.sources import is_number
from abbel_cli.util.sequences import grouped

_SECTION = "Scores"
_COST_AXES = dict(zip(COSTS, ("peak tokens: the largest call", "total tokens: all calls", "uncached tokens")))


@dataclass(frozen=True)
class TaskFamily:
    """The task sets of one environment that differ in one number alone: the horizon."""

    horizon: str | None
    task_sets: list[TaskSet]
    """From the shortest horizon to the longest. Without a horizon there is one."""

    @property
    def title(self) -> str:
        return self.task_sets[0].title_without(self.horizon)

    @property
    def longest(self) -> TaskSet:
        """The longest horizon among those at which the most settings were scored."""
        return max(reversed(self.task_sets), key=lambda task_set: len(task_set.scored()))

    def lines(self) -> dict[str, list[Point]]:
        """Returns each setting's last step at every horizon."""
        return grouped((point for task_set in self.task_sets for point in task_set.scored()), lambda p: p.label)


def families_of(task_sets: Sequence[TaskSet]) -> Iterator[TaskFamily]:
    for alike in grouped(task_sets, lambda task_set: (task_set.env, *sorted(task_set.variant))).values():
        values = {name: [task_set.variant[name] for task_set in alike] for name in alike[0].variant}
        numbers = [name for name, found in values.items() if all(map(is_number, found)) and len(set(found)) > 1]
        yield from _along(numbers[0], alike) if len(numbers) == 1 else (TaskFamily(None, [one]) for one in alike)


def _along(horizon: str, task_sets: Sequence[TaskSet]) -> list[TaskFamily]:
    ordered = sorted(task_sets, key=lambda task_set: task_set.variant[horizon])
    return [TaskFamily(horizon, group) for group in grouped(ordered, lambda one: one.title_without(horizon)).values()]


def horizon_charts(families: Sequence[TaskFamily]) -> Iterator[Chart]:
    panels = [_by_horizon(family, "success") for family in families]
    yield chart("success_by_horizon", _SECTION, "Success by horizon", "Each setting at its last step.", panels)
    caption = "Means per episode. Up and to the left is better. Uncached tokens are those that no prefix cache saves."
    costs = [panel for family in families for panel in _by_cost(family)]
    yield chart("success_by_cost", _SECTION, "Success against cost", caption, costs)
    panels = [_by_horizon(family, "reward") for family in families]
    yield chart("score_by_variant", _SECTION, "Reward by horizon", "Each setting at its last step.", panels)


def _by_horizon(family: TaskFamily, name: str) -> Panel | None:
    if not (horizon := family.horizon) or len(family.task_sets) < 2:
        return None
    series = [
        Series(label, {point.first.variant[horizon]: point.figures[name] for point in points})
        for label, points in family.lines().items()
    ]
    ticks = [task_set.variant[horizon] for task_set in family.task_sets]
    return Panel(family.title, words(horizon), name, series, share=is_share(name), ticks=ticks, may_be_log=True)


def _by_cost(family: TaskFamily) -> Iterator[Panel]:
    """Compares settings at one horizon, since a longer game costs more in every mode."""
    points = family.longest.scored()
    if not family.horizon and len({point.first.row_id.mode for point in points}) < 2:
        return
    for cost, axis in _COST_AXES.items():
        known = [point for point in points if cost in point.figures]
        marks = [ScatterSeries(p.label, [(p.figures[cost], p.figures["success"], "")]) for p in known]
        if len(marks) > 1:
            yield Panel(family.longest.title, axis, "success", scatters=marks, share=True, may_be_log=True)
