"""Means and standard errors over seeds, and differences on paired tasks."""

from collections.abc import Iterable, Mapping, Sequence
from math import hypot
from statistics import fmean
from typing import Any, NamedTuple

from abbel_cli.core.metrics import mean_and_sem
from abbel_cli.util.numbers import ROUNDING_ERROR

Scores = Mapping[Any, float]
"""One trained model's values of one figure, by episode. The last part of an episode's key is its task's hash."""
Seeded = Sequence[tuple[Any, Scores]]
"""The models of one setting, each with its training seed."""


class Estimate(NamedTuple):
    mean: float
    sem: float


class Difference(NamedTuple):
    mean: float
    sem: float
    tasks: int

    @property
    def is_clear(self) -> bool:
        """Whether it exceeds two standard errors. An error of 0 counts, unless it comes from a single task."""
        return abs(self.mean) > max(2 * self.sem, ROUNDING_ERROR) and (self.sem > 0 or self.tasks > 1)


def pooled_estimate(seeds: Iterable[Scores]) -> Estimate | None:
    """Estimates over one seed's distinct tasks, or over several seeds' means, since episodes share a seed's luck."""
    seeds = [values for values in seeds if values]
    if not seeds:
        return None
    return over_tasks(seeds[0]) if len(seeds) == 1 else over_seeds([fmean(scores.values()) for scores in seeds])


def over_tasks(scores: Scores) -> Estimate:
    return Estimate(*mean_and_sem(list(scores.values()), [key[-1] for key in scores]))


def over_seeds(means: Sequence[float]) -> Estimate:
    return Estimate(*mean_and_sem(means))


def paired(ours: Seeded, theirs: Seeded) -> Difference | None:
    """Ours minus theirs, on the tasks that both have scored. None if there are none."""
    partners = dict(theirs)
    if len(ours) == len(theirs) == len(partners) > 1 and partners.keys() == dict(ours).keys():
        gaps = [_gaps(scores, partners[seed]) for seed, scores in ours]
        estimate = pooled_estimate(gaps) if all(gaps) else None
        return estimate and Difference(*estimate, min(map(_distinct, gaps)))
    sides = [[scores for _, scores in side] for side in (ours, theirs)]
    tasks = sorted(set.intersection(*(set(scores) for side in sides for scores in side)))
    if not tasks:
        return None
    mean, task_error = over_tasks(_gaps(*({t: fmean(s[t] for s in side) for t in tasks} for side in sides)))
    seed_errors = [mean_and_sem([fmean(scores[task] for task in tasks) for scores in side])[1] for side in sides]
    # A lone model has no spread over seeds to show its noise, so the tasks have to show it.
    lone = any(len(side) == 1 for side in sides)
    return Difference(mean, hypot(*seed_errors, task_error if lone else 0.0), _distinct(tasks))


def _gaps(ours: Scores, theirs: Scores) -> Scores:
    return {task: value - theirs[task] for task, value in ours.items() if task in theirs}


def _distinct(keys: Iterable[Any]) -> int:
    return len({key[-1] for key in keys})
