"""Starting a run, or making sure that a command really continues the one in its folder."""

from pathlib import Path
from typing import Any

from abbel_cli.envs.base import Environment
from abbel_cli.errors import UserError
from abbel_cli.plugins import code_file
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run, refuse_changed_data, refuse_changes
from abbel_cli.settings.recipe import Recipe, Setup
from abbel_cli.settings.schema import CHECKPOINTING, EXECUTION, TrainSettings
from abbel_cli.training.demonstrations import episode_files
from abbel_cli.training.plan import Plan

FREE_TO_CHANGE = (*EXECUTION, *CHECKPOINTING, "steps", "parser_url", "parser_key_env")
_CHOSEN = (
    *("model", "revision", "precision", "compile", "lr", "lora_rank"),
    *("warm_start_steps", "warm_start_lr", "parser_model"),
)


def has_work(run: Run) -> bool:
    """Until a run has a step or a checkpoint there is nothing to protect, so corrected settings may replace it."""
    return run.exists and bool(run.checkpoints.steps(interim=True) or run.metrics())


def with_earlier_choices(setup: Setup[TrainSettings], run: Run) -> Setup[TrainSettings]:
    """What abbel chose when the run began still holds, on whatever machine it continues."""
    if not has_work(run):
        return setup
    before = {"compile": False, **run.info()["settings"]}  # Runs of 0.1.0 were not compiled, and do not say so.
    unset = [name for name in _CHOSEN if getattr(setup.settings, name) in (None, "auto")]
    if setup.settings.model not in (None, before["model"]) and "revision" in unset:
        unset.remove("revision")
    return setup.choosing(**{name: before[name] for name in unset})


def check_continues(run: Run, plan: Plan, env: Environment) -> None:
    if not has_work(run):
        return
    info, latest = run.info(), run.checkpoints.latest
    refuse_changes(run.path, info["settings"], plan.setup.values(), [*FREE_TO_CHANGE, *plan.setup.addresses()])
    refuse_changed_data(run.path, info["data"], _inputs(plan, env))
    if info["model"] != plan.source.fingerprint():
        raise UserError(
            f"The model {plan.source.name} has changed since {run.path} began; restore it, or pass a new --out."
        )
    if plan.settings.steps < latest:
        raise UserError(f"{run.path} has reached step {latest}, so --steps cannot be {plan.settings.steps}; raise it.")
    if 0 < latest < plan.settings.steps and not (run.checkpoints.path(latest) / OPTIMIZER).exists():
        raise UserError(
            f"{run.checkpoints.path(latest)} has no optimizer state to continue from; restore it, or pass a new --out."
        )


def begin(run: Run, plan: Plan, recipe: Recipe, env: Environment) -> None:
    """Write down what the run is, and forget any steps that were logged after its last checkpoint."""
    values: dict[str, Any] = plan.setup.values()
    if not has_work(run):
        run.create(values, _inputs(plan, env), plan.source.fingerprint())
    run.write_recipe({**values, "test": recipe.test_values()}, _code(plan))
    run.rewind(run.checkpoints.latest)
    if run.checkpoints.latest == plan.settings.steps:
        run.checkpoints.promote(plan.settings.steps)


def _code(plan: Plan) -> list[Path]:
    return [file for name in (plan.setup.target, plan.settings.grader) if (file := code_file(name or ""))]


def _inputs(plan: Plan, env: Environment) -> list[Path]:
    stored = plan.settings.warm_start_from
    return [*env.data_files(), *_code(plan), *(episode_files(stored) if stored else ())]
