"""The report's first sentence: which setting did best, and what differs from it beyond its error."""

from collections import defaultdict
from collections.abc import Sequence

from abbel_cli.core.metrics import COSTS
from abbel_cli.reporting.horizons import TaskFamily
from abbel_cli.reporting.pooling import paired
from abbel_cli.reporting.results import Point, TaskSet
from abbel_cli.reporting.text_tables import figure_text

_MOST_CLAUSES, _MOST_NAMES = 3, 4


def headline(families: Sequence[TaskFamily]) -> str:
    """Returns one sentence, with a clause for each environment at its longest horizon."""
    task_sets = [family.longest for family in families if family.longest.scored()]
    if not task_sets:
        return "Nothing has been scored on test tasks yet."
    clauses = [f"{task_set.title}, {_verdict(_contenders(task_set))}" for task_set in task_sets[:_MOST_CLAUSES]]
    rest = len(task_sets) - len(clauses)
    return f"On {'; on '.join(clauses)}{f'; the tables have {rest} more' if rest else ''}."


def _contenders(task_set: TaskSet) -> list[Point]:
    """Returns each setting's last step. A lone trained setting is also set against its own step 0."""
    points = task_set.scored()
    trained = [point for point in points if point.step]
    start = task_set.settings[trained[0].label].get(0) if len(trained) == 1 else None
    return [*points, start] if start and start.figures else points


def _verdict(points: Sequence[Point]) -> str:
    nobody_won = not any(point.figures["success"].mean for point in points)
    score = "reward" if nobody_won and len({point.figures["reward"].mean for point in points}) > 1 else "success"
    best, *others = sorted(points, key=lambda point: -point.figures[score].mean)
    steps_differ = len({point.step for point in points} - {None}) > 1

    def name(point: Point) -> str:
        label = f'"{point.label}"' if "," in point.label else point.label
        return f"{label} at step {point.step}" if steps_differ and point.step is not None else label

    def value(point: Point) -> str:
        return figure_text(score, point.figures[score].mean)

    if not others:
        return f"{name(best)} has {score} {value(best)} ± {figure_text(score, best.figures[score].sem)}"
    relations = defaultdict(list)
    for other in others:
        relations[_relation(best, other, score)].append(f"{name(other)} ({value(other)})")
    parts = [relation.format(_listed(names)) for relation, names in relations.items()]
    if costs := _costs(best, others[0]):
        parts.append(f"uses {costs} than {name(others[0])}")
    return f"{name(best)} ({score} {value(best)}) {', and '.join(parts)}"


def _relation(best: Point, other: Point, score: str) -> str:
    if not (gap := paired(best.scores(score), other.scores(score))):
        return "shares no tasks with {}"
    if not gap.is_clear:
        return "is within error of {}"
    # The means may cover different tasks, so the best mean can lose on those that both played.
    return "beats {} by over two standard errors" if gap.mean > 0 else "loses to {} on the tasks that both played"


def _costs(best: Point, rival: Point) -> str:
    """Names the costs that differ beyond their error, in either direction."""
    found: dict[str, list[str]] = {"fewer": [], "more": []}
    for cost in COSTS:
        if (gap := paired(best.scores(cost), rival.scores(cost))) and gap.is_clear:
            found["more" if gap.mean > 0 else "fewer"].append(cost.removesuffix("_tokens"))
    return " but ".join(f"{direction} {_listed(costs)} tokens" for direction, costs in found.items() if costs)


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
