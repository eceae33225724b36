"""A learner and an engine on one device, kept in step with each other."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from abbel_cli.engines.launch import open_sampler
from abbel_cli.engines.sampler import Sampler
from abbel_cli.models.budget import Budget
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.learner import Learner, Update, build_learner
from abbel_cli.training.loss import Objective
from abbel_cli.training.packing import Row
from abbel_cli.training.sync import WeightSync


@dataclass
class Stack:
    learner: Learner
    sampler: Sampler
    _sync: WeightSync
    adapter: str | None = None
    """The one that requests must carry to sample from the learner's weights."""

    def backward(self, rows: Sequence[Row]) -> Update:
        """The engine lends its memory until `step`."""
        self.sampler.backend.sleep()
        return self.learner.backward(rows)

    def step(self, update: Update) -> None:
        self.learner.step(update)
        self.sampler.backend.wake()

    def sync(self) -> str | None:
        """Give the engine the learner's weights. Returns the adapter that requests must now carry, if any."""
        self.adapter = self._sync.push()
        return self.adapter


@contextmanager
def open_stack(engine: str, budget: Budget, settings: TrainSettings) -> Iterator[Stack]:
    sleeps = engine == "vllm" and budget.must_sleep()
    context = settings.context * (2 if settings.grader else 1)  # A grader may score more text than any call holds.
    objective = Objective(settings.kl_coef, settings.entropy_coef, settings.temperature, settings.staleness > 0)
    with (
        TemporaryDirectory(prefix="abbel-") as scratch,
        open_sampler(engine, budget, context, settings.staleness + 1, sleeps) as sampler,
    ):
        learner = build_learner(budget, settings, objective, sleeps)
        yield Stack(learner, sampler, WeightSync(learner.policy, sampler.backend, Path(scratch), settings.staleness))
