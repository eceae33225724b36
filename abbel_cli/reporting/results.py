"""Evaluations, gathered by setting and step, and the rows and comparisons that they add up to."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any

from abbel_cli.core.metrics import COSTS, apart_from, counts, endings, figure_names, pass_at_k
from abbel_cli.reporting.naming import evaluation_identity, labels
from abbel_cli.reporting.pooling import Estimate, Scores, Seeded, paired, pooled_estimate
from abbel_cli.reporting.sources import EpisodeStats, Evaluation, TaskKey
from abbel_cli.util.hashing import sampled_part
from abbel_cli.util.sequences import grouped

SummaryRow = dict[str, Any]
ALL_PAIRS_UP_TO = 10


@dataclass
class Replicate:
    """One set of weights. Runs that share it, as they share step 0 without a warm start, count once."""

    seed: Any
    episodes: dict[TaskKey, EpisodeStats] = field(default_factory=dict)

    def scores(self, name: str) -> Scores:
        return {task: one.figures[name] for task, one in self.episodes.items() if name in one.figures}


@dataclass
class Point:
    """One setting at one step."""

    label: str
    first: Evaluation
    varied: Collection[str] = ()
    """The names in any variant of its environment."""
    replicates: dict[Any, Replicate] = field(default_factory=dict)

    def add(self, row: Evaluation) -> None:
        seed = row.training.settings.get("seed") if row.training else row.row_id.run
        replicate = self.replicates.setdefault(
            sampled_part(row.fingerprint.models.get("model", "")) or seed, Replicate(seed)
        )
        replicate.episodes = row.episodes | {task: one for task, one in replicate.episodes.items() if one.figures}

    @property
    def step(self) -> int | None:
        return self.first.row_id.step

    @property
    def episodes(self) -> Iterator[EpisodeStats]:
        return (one for replicate in self.replicates.values() for one in replicate.episodes.values())

    def estimate(self, value: Callable[[EpisodeStats], float | None]) -> Estimate | None:
        """Estimates any figure of an episode. Outages, and episodes that have no such figure, are left out."""
        return pooled_estimate(
            {key: found for key, one in replicate.episodes.items() if one.figures and (found := value(one)) is not None}
            for replicate in self.replicates.values()
        )

    def curve(self, name: str) -> dict[int, Estimate]:
        """Returns each turn's mean over the episodes that reached it."""
        turns: dict[int, dict[int, dict[TaskKey, float]]] = defaultdict(lambda: defaultdict(dict))
        for place, replicate in enumerate(self.replicates.values()):
            for key, one in replicate.episodes.items():
                for turn, value in one.curves.get(name, {}).items():
                    turns[turn][place][key] = value
        return {turn: estimate for turn in sorted(turns) if (estimate := pooled_estimate(turns[turn].values()))}

    def scores(self, name: str) -> Seeded:
        return [(replicate.seed, replicate.scores(name)) for replicate in self.replicates.values()]

    @cached_property
    def figures(self) -> dict[str, Estimate]:
        return {
            name: estimate
            for name in figure_names(one.result for one in self.episodes)
            if (estimate := pooled_estimate(scores for _, scores in self.scores(name)))
        }

    def _pass_at_k(self) -> dict[str, Estimate]:
        """Estimates each k that all seeds allow. One seed's tries are never mixed with another's."""
        seeds = [pass_at_k(one.result for one in seed.episodes.values()) for seed in self.replicates.values()]
        return {
            name: estimate
            for name in seeds[0]
            if all(name in seed for seed in seeds)
            and (estimate := pooled_estimate({(task,): p for task, p in seed[name].items()} for seed in seeds))
        }

    def row(self) -> SummaryRow:
        row_id, results = self.first.row_id, [one.result for one in self.episodes]
        row = {"setting": self.label, "env": row_id.env, "model": row_id.model, "mode": row_id.mode, **row_id.variant}
        row |= {"step": row_id.step, "seeds": len(self.replicates), **counts(results)}
        for name, estimate in (self.figures | self._pass_at_k()).items():
            row |= apart_from(self.varied, {name: estimate.mean, f"{name}_sem": estimate.sem})
        return row | endings(results) | self.first.baselines


@dataclass
class TaskSet:
    """One variant of one environment: the tasks on which settings can be compared."""

    env: str
    variant: dict[str, Any]
    settings: dict[str, dict[int | None, Point]] = field(default_factory=dict)
    env_metrics: set[str] = field(default_factory=set)
    evaluations: list[tuple[str, Evaluation]] = field(default_factory=list)
    """Each with its setting's label."""

    @property
    def title(self) -> str:
        return self.title_without(None)

    def title_without(self, left_out: str | None) -> str:
        return ", ".join([self.env, *(f"{name}={value}" for name, value in self.variant.items() if name != left_out)])

    def points(self, label: str) -> list[Point]:
        return sorted(self.settings[label].values(), key=lambda point: point.step or 0)

    def last(self) -> list[Point]:
        return [self.points(label)[-1] for label in self.settings]

    def scored(self) -> list[Point]:
        """Returns each setting's last step, unless outages ended all its episodes."""
        return [point for point in self.last() if point.figures]

    def rows(self) -> list[SummaryRow]:
        return [point.row() for label in self.settings for point in self.points(label)]

    def comparisons(self) -> list[SummaryRow]:
        """Returns each setting's last step against its step 0, then settings against each other."""
        pairs = [(p, self.settings[p.label][0]) for p in self.last() if p.step and 0 in self.settings[p.label]]
        names = sorted(self.settings, key=lambda label: None not in self.settings[label])  # Plain models first.
        rivals = combinations(names, 2) if len(names) <= ALL_PAIRS_UP_TO else ((names[0], n) for n in names[1:])
        pairs += [self._level(later, earlier) for earlier, later in rivals]
        return [self._compare(ours, theirs) for ours, theirs in pairs]

    def _level(self, ours: str, theirs: str) -> tuple[Point, Point]:
        """Returns the last trained step that both have, so that neither has trained longer; else the last of each."""
        if shared := [step for step in self.settings[ours] if step and step in self.settings[theirs]]:
            return self.settings[ours][max(shared)], self.settings[theirs][max(shared)]
        return self.points(ours)[-1], self.points(theirs)[-1]

    def _compare(self, ours: Point, theirs: Point) -> SummaryRow:
        row = {"env": self.env, "setting": ours.label, **self.variant, "step": ours.step}
        row |= {"against": theirs.label, "against_step": theirs.step, "tasks": 0}
        for name in dict.fromkeys(["reward", "success", *sorted(self.env_metrics), *COSTS]):
            if difference := paired(ours.scores(name), theirs.scores(name)):
                row |= apart_from(ours.varied, {name: difference.mean, f"{name}_sem": difference.sem})
                row["tasks"] = row["tasks"] or difference.tasks
        return row


def task_sets_of(evaluations: Sequence[Evaluation]) -> list[TaskSet]:
    """Groups evaluations by environment and variant, in the order in which the folders were named."""
    with_mode = len({row.row_id.mode for row in evaluations if not row.row_id.run}) > 1
    task_sets: dict[tuple[str, str], TaskSet] = {}
    for env, rows in grouped(evaluations, lambda row: row.row_id.env).items():
        identities = [evaluation_identity(row, with_mode) for row in rows]
        named, varied = labels(identities), {name for row in rows for name in row.row_id.variant}
        for row, identity in zip(rows, identities):
            variant, label = row.variant, named[identity.key]
            task_set = task_sets.setdefault((env, json.dumps(variant, sort_keys=True)), TaskSet(env, variant))
            task_set.evaluations.append((label, row))
            task_set.env_metrics |= row.env_metrics
            task_set.settings.setdefault(label, {}).setdefault(row.row_id.step, Point(label, row, varied)).add(row)
    return list(task_sets.values())
