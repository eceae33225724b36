"""The figures of scores: over training, between settings, and against tokens."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import isfinite

from abbel_cli.core.metrics import is_share
from abbel_cli.reporting.charts import Chart, Panel, ScatterSeries, Series, chart, words
from abbel_cli.reporting.horizons import TaskFamily
from abbel_cli.reporting.naming import run_settings
from abbel_cli.reporting.pooling import Estimate, over_seeds, pooled_estimate
from abbel_cli.reporting.published import Published
from abbel_cli.reporting.results import Point, TaskSet
from abbel_cli.reporting.sources import Training
from abbel_cli.util.sequences import grouped

MOST_ENV_METRICS = 6
FEW_WINS = 10
_SECTION = "Scores"
_TRAINING = (
    "reward",
    "success",
    "val_reward",
    "belief_accuracy",
    "grade",
    "belief_tokens",
    "kl",
    "entropy",
    "grad_norm",
)


def score_charts(families: Sequence[TaskFamily], published: Published) -> Iterator[Chart]:
    task_sets = [task_set for family in families for task_set in family.task_sets]
    own = sorted({name for task_set in task_sets for name in task_set.env_metrics}, key=lambda name: (len(name), name))
    for name in dict.fromkeys(["success", *own[:MOST_ENV_METRICS], "reward", "belief_accuracy"]):
        panels = [_by_step(task_set, name, published) for task_set in task_sets]
        yield chart(f"{name}_by_step", _SECTION, f"{words(name).capitalize()} by step", "On the test tasks.", panels)
    bars = [_success_bars(task_set.title, task_set.last()) for task_set in task_sets]
    yield chart("success", _SECTION, "Success", "Each setting at its last step.", [*bars, _all_games(task_sets)])
    caption = "The share of episodes won within this many valid actions, at the last step."
    yield chart("success_by_attempt", _SECTION, "Success by attempt", caption, map(_by_attempt, task_sets))
    caption = f"Winners only, at the last step. A setting with {FEW_WINS} wins or fewer is hidden."
    yield chart("steps_to_win", _SECTION, "Steps to win", caption, map(_steps_to_win, task_sets))
    caption = "Each episode's peak, averaged. A line joins one setting's variants, or else its steps."
    for name, cost, axis in (
        ("peak_tokens", "peak_tokens", "tokens of the largest call"),
        ("memory", "peak_belief_tokens", "tokens of the longest belief"),
    ):
        panels = [_trade_off(family, cost, axis) for family in families]
        yield chart(f"score_by_{name}", _SECTION, f"Score against {words(name)}", caption, panels)


def _by_step(task_set: TaskSet, name: str, published: Published) -> Panel | None:
    series = []
    for label in task_set.settings:
        ours = {point.step: point.figures[name] for point in task_set.points(label) if name in point.figures}
        theirs = {step: Estimate(value, 0) for step, value in published.curve(task_set, label, name).items()}
        series += [
            Series(label, {step: ours[step] for step in ours if step is not None}),
            Series(label, {0: ours[None]} if None in ours else {}, "level"),
            Series(label, {step: theirs[step] for step in theirs if step is not None and ours}, "published"),
        ]
    if all(len(one.points) < 2 for one in series):
        return None
    chance = {point.first.baselines.get(f"random_{name}") for point in task_set.last()}
    if len(chance) == 1 and (level := chance.pop()) is not None:
        series.append(Series("random play", {0: Estimate(level, 0)}, "level"))
    warmed = any(point.first.training and point.first.training.is_warmed for point in task_set.last())
    axis = "training step (0 is after the warm start)" if warmed else "training step"
    return Panel(task_set.title, axis, words(name), series, share=is_share(name))


def _success_bars(title: str, points: Sequence[Point]) -> Panel | None:
    bars = {point.label: point.figures["success"] for point in points if point.figures}
    return Panel(title, "success", "", bars=bars, share=True) if len(bars) > 1 else None


def _all_games(task_sets: Sequence[TaskSet]) -> Panel | None:
    """Pools the episodes of the settings that played every game."""
    if len({task_set.env for task_set in task_sets}) < 2:
        return None
    bars = {}
    for label, points in grouped((p for task_set in task_sets for p in task_set.last()), lambda p: p.label).items():
        seeds: dict[object, dict[tuple[object, ...], float]] = defaultdict(dict)
        for point in points:
            for seed, scores in point.scores("success"):
                seeds[seed] |= {(*key, (point.first.row_id.env, key[-1])): value for key, value in scores.items()}
        if len(points) == len(task_sets) and (estimate := pooled_estimate(seeds.values())):
            bars[label] = estimate
    return Panel("all together", "success", "", bars=bars, share=True)


def _by_attempt(task_set: TaskSet) -> Panel | None:
    most = int(max((one.figures.get("turns", 0) for point in task_set.last() for one in point.episodes), default=0))
    winning = {one.figures["turns"] for p in task_set.last() for one in p.episodes if one.figures.get("success")}
    if len(winning) < 2:  # It would only repeat the success rate.
        return None
    series = [Series(point.label, _won_within(point, most)) for point in task_set.scored()]
    return Panel(task_set.title, "attempts", "success", series, share=True)


def _won_within(point: Point, most: int) -> dict[float, Estimate]:
    """Estimates only where an episode was won, since a pass for each attempt would be quadratic in a long game."""
    winning = {one.figures["turns"] for one in point.episodes if one.figures.get("success")}

    def within(turn: int) -> Estimate | None:
        return point.estimate(lambda one: float(one.figures["success"] and one.figures["turns"] <= turn))

    curve: dict[float, Estimate] = {}
    for turn in range(1, most + 1):
        curve[turn] = (within(turn) or Estimate(0, 0)) if turn == 1 or turn in winning else curve[turn - 1]
    return curve


def _steps_to_win(task_set: TaskSet) -> Panel | None:
    points = [p for p in task_set.last() if sum(one.figures.get("success", 0) for one in p.episodes) > FEW_WINS]
    scaled = all(one.horizon for point in points for one in point.episodes if one.figures)
    estimates = {
        point.label: point.estimate(
            lambda one: one.figures["turns"] / (one.horizon if scaled else 1) if one.figures["success"] else None
        )
        for point in points
    }
    bars = {label: estimate for label, estimate in estimates.items() if estimate}
    axis = "winning step ÷ horizon" if scaled else "winning step"
    return Panel(task_set.title, axis, "", bars=bars, share=scaled) if len(task_set.settings) > 1 else None


def _trade_off(family: TaskFamily, cost: str, axis: str) -> Panel | None:
    first, varied = family.task_sets[0], len(family.task_sets) > 1
    paths = family.lines() if varied else {label: first.points(label) for label in first.settings}
    scatters = []
    for label, points in paths.items():
        points = [point for point in points if cost in point.figures]
        marks = [
            (p.figures[cost], p.figures["reward"], _mark(p, varied, p is points[0], p is points[-1])) for p in points
        ]
        scatters += [ScatterSeries(label, marks)] if marks else []
    # One run's steps show no trade-off, nor does the untrained model that lies among its evaluations.
    rows = [paths[scatter.label][0].first for scatter in scatters]
    several = sum(bool(row.row_id.run) or not row.in_run for row in rows) > (0 if varied else 1)
    return Panel(family.title, axis, "reward", scatters=scatters, may_be_log=True) if several else None


def _mark(point: Point, varied: bool, first: bool, last: bool) -> str:
    if varied:
        variant = point.first.variant
        return ", ".join(f"{words(name)} {value}" if last else str(value) for name, value in variant.items())
    return f"step {point.step}" if point.step is not None and (first or last) else ""


def training_chart(runs: Sequence[Training]) -> Chart:
    settings = run_settings([run for run in runs if run.metrics])
    panels = []
    for name in _TRAINING:
        series = [Series(label, _over_seeds(seeds, name)) for label, seeds in settings.items()]
        panel = Panel(words(name), "training step", "", series, share=is_share(name))
        if any(len(one.points) > 1 for one in series) and (name == "reward" or not panel.is_flat):
            panels.append(panel)
    return chart("training", "Training", "Training", "On the training tasks. Bands need several seeds.", panels)


def _over_seeds(runs: Sequence[Training], name: str) -> dict[float, Estimate]:
    steps = defaultdict(list)
    for line in (line for run in runs for line in run.metrics):
        if isinstance(value := line.get(name), int | float) and isfinite(value):
            steps[line["step"]].append(value)
    return {step: over_seeds(values) for step, values in steps.items()}
