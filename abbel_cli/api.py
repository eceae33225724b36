"""`abbel train`, `abbel eval` and `abbel play` as functions. Every flag is a keyword, with underscores.

They block until the job is done, also where an event loop is running, as in a notebook. They print progress to
standard error, unless given a `Progress` of your own.
"""

from collections.abc import Coroutine, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeVar

from abbel_cli.agent.records import Episode
from abbel_cli.envs.base import Environment
from abbel_cli.errors import UserError
from abbel_cli.evaluation import sweep
from abbel_cli.evaluation.one_episode import play_one
from abbel_cli.interrupts import interruptible, run_interruptibly
from abbel_cli.plugins import provided
from abbel_cli.progress import Progress
from abbel_cli.runs.folder import Run
from abbel_cli.settings.recipe import load_recipe, merge
from abbel_cli.threads import run_blocking

T = TypeVar("T")
Place = str | PathLike[str]
Target = Place | type[Environment]


def train(
    target: Target,
    /,
    *,
    out: Place | None = None,
    test: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Train, or continue the run in `out`. Returns its folder as `run`, its `settings` and its last metrics.

    `test` holds the settings that differ at test time, and `grader` may be a function.
    """
    with _job(target, settings) as (name, flags):
        recipe = load_recipe(name, trust_code).overridden(flags)
        recipe = replace(recipe, test=merge(recipe.test, test or {}))
        recipe.check()

        from abbel_cli.training import job

        return _run(job.train(recipe, Path(out) if out else None, progress or _printing(), dry_run))


def evaluate(
    target: Target | None = None,
    /,
    *,
    ckpts: Place | Sequence[Place] = (),
    steps: Sequence[int] = (),
    out: Place | None = None,
    watch: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Evaluate runs or checkpoints, or one `model`. Returns the summary's rows."""
    folders = [Path(ckpts)] if isinstance(ckpts, str | PathLike) else [Path(folder) for folder in ckpts]
    with _job(target or "", settings) as (name, flags):
        request = sweep.EvalRequest(name or None, folders, steps, flags, Path(out) if out else None, watch, trust_code)
        result = _run(sweep.evaluate(request, progress or _printing()))
    if result.problems:
        raise UserError("\n".join(result.problems))
    return result.rows


def play(
    target: Target, /, *, task: int = 0, trust_code: bool = False, progress: Progress | None = None, **settings: Any
) -> Episode:
    """One episode of test task number `task`, by `model`. A run as the target plays its latest checkpoint."""
    with _job(target, settings) as (name, flags):
        flags = {"model": name, **flags} if Run(Path(name)).exists else flags
        return _run(play_one(load_recipe(name, trust_code), flags, progress or _printing(), task))


@contextmanager
def _job(target: Target, settings: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """While a job runs: its target and settings as a command line would give them, which is how a run records them."""
    if not isinstance(target, str | PathLike | type):
        raise UserError(f"The target cannot be {target!r}; pass an Environment class itself, a name or a path.")
    with ExitStack() as stack, interruptible():
        flags = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()}
        if callable(flags.get("grader")):
            flags["grader"] = stack.enter_context(provided(flags["grader"]))
        yield stack.enter_context(provided(target)) if isinstance(target, type) else fspath(target), flags


def _run(job: Coroutine[Any, Any, T]) -> T:
    return run_blocking(job, run_interruptibly)


def _printing() -> Progress:
    from abbel_cli.commands.display import LiveProgress

    return LiveProgress()
