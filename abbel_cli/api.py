"""`abbel train`, `eval`, `study` and `play` as functions. Every flag is a keyword, with underscores.

They block until the job is done, also where an event loop is running, as in a notebook. They print progress to
standard error, unless given a `Progress` of your own.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from abbel_cli.commands.display import LiveProgress
from abbel_cli.core.components import COMPONENTS
from abbel_cli.core.records import Episode
from abbel_cli.core.schema import merge
from abbel_cli.envs.base import Environment
from abbel_cli.evaluation import sweep
from abbel_cli.evaluation.one_episode import play_one
from abbel_cli.runs.folder import Run
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.util.concurrency import run_blocking
from abbel_cli.util.errors import UserError
from abbel_cli.util.interrupts import interruptible, run_interruptibly
from abbel_cli.util.plugins import provided
from abbel_cli.util.process import restoring_process
from abbel_cli.util.progress import Progress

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
    """Trains, or continues the run in `out`. Returns its folder as `run`, its `settings` and its last metrics.

    `test` holds the settings that differ at test time, and a mode, grader, advantage or loss may be its code.
    """
    with _job(target, settings) as (name, flags):
        recipe = load_recipe(name, trust_code).overridden(flags)
        recipe = replace(recipe, test=merge(recipe.test, test or {}))
        recipe.check()

        from abbel_cli.training import job

        return run_blocking(
            job.train(recipe, Path(out) if out else None, progress or LiveProgress(), dry_run), run_interruptibly
        )


def evaluate(
    target: Target | None = None,
    /,
    *,
    ckpts: Place | Sequence[Place] = (),
    steps: Sequence[int] = (),
    vary: Mapping[str, Sequence[Any]] = {},
    out: Place | None = None,
    watch: bool = False,
    trust_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Evaluates runs or checkpoints, or one `model`. Returns the summary's rows."""
    folders = [Path(ckpts)] if isinstance(ckpts, str | PathLike) else [Path(folder) for folder in ckpts]
    with _job(target or "", settings) as (name, flags):
        place = Path(out) if out else None
        request = sweep.EvalRequest(name or None, folders, steps, flags, place, watch, trust_code, vary)
        result = run_blocking(sweep.evaluate(request, progress or LiveProgress()), run_interruptibly)
    if result.problems:
        raise UserError("\n".join(result.problems))
    return result.rows


def study(
    target: Target,
    /,
    *,
    vary: Mapping[str, Sequence[Any]] = {},
    seeds: Sequence[int] = (),
    test_vary: Mapping[str, Sequence[Any]] = {},
    test: Mapping[str, Any] = {},
    out: Place | None = None,
    workers: int | None = None,
    trust_code: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Trains and evaluates every combination on each seed, or continues in `out`. Returns the report's record."""
    from abbel_cli.reporting.report import write_report
    from abbel_cli.studies.design import design_study
    from abbel_cli.studies.job import run_study

    with _job(target, settings) as (name, flags):
        design = design_study([load_recipe(name, trust_code)], flags, vary, seeds, test_vary, test)
        job = run_study(design, Path(out) if out else None, progress or LiveProgress(), workers)
        result = run_blocking(job, run_interruptibly)
        report = write_report(result.folders, result.report, None, 30, Progress())
    if problems := [*result.problems, *report.problems]:
        raise UserError("\n".join(problems))
    return report.record()


def play(
    target: Target, /, *, task: int = 0, trust_code: bool = False, progress: Progress | None = None, **settings: Any
) -> Episode:
    """Plays test task number `task` with `model`. A run as the target plays its latest checkpoint."""
    with _job(target, settings) as (name, flags):
        flags = {"model": name, **flags} if Run(Path(name)).exists else flags
        return run_blocking(
            play_one(load_recipe(name, trust_code), flags, progress or LiveProgress(), task), run_interruptibly
        )


@contextmanager
def _job(target: Target, settings: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a job's target and settings as a command line would give them, which is how a run records them."""
    if not isinstance(target, str | PathLike | type):
        raise UserError(f"The target cannot be {target!r}; pass an Environment class itself, a name or a path.")
    with ExitStack() as stack, interruptible(), restoring_process():
        flags = {name: fspath(value) if isinstance(value, PathLike) else value for name, value in settings.items()}
        flags |= {kind: stack.enter_context(provided(flags[kind])) for kind in COMPONENTS if callable(flags.get(kind))}
        yield stack.enter_context(provided(target)) if isinstance(target, type) else fspath(target), flags
