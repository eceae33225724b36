"""Starts a run, or makes sure that a command really continues the one in its folder."""

from dataclasses import replace

from abbel_cli.agent.episode import task_prompt
from abbel_cli.agent.spec import AgentSpec
from abbel_cli.core.schema import merge
from abbel_cli.core.settings import CHECKPOINTING, EXECUTION, PAPER_SETTINGS, TrainSettings
from abbel_cli.envs.base import Environment
from abbel_cli.envs.setup import Setup
from abbel_cli.grading.base import make_grader
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.fingerprint import Fingerprint, refuse_changed_settings
from abbel_cli.runs.folder import Run, episode_files
from abbel_cli.runs.idle_settings import changed_among, idle_settings, refuse_idle
from abbel_cli.runs.models import recorded_template
from abbel_cli.runs.plan import Plan
from abbel_cli.runs.recipe import Recipe
from abbel_cli.util.errors import UserError
from abbel_cli.util.yaml_file import read_yaml

FREE_TO_CHANGE = (*EXECUTION, *CHECKPOINTING, "steps")
_CHOSEN = ("model", "revision", "precision", "compile", "lr", "lora_rank", "warm_start_steps", "warm_start_lr")


def has_work(run: Run) -> bool:
    """Returns whether the run has a step or a checkpoint. Until then, corrected settings may replace it."""
    return run.exists and bool(run.checkpoints.steps(interim=True) or run.metrics())


def training_setup(recipe: Recipe, run: Run) -> Setup[TrainSettings]:
    """Returns the job's settings. What abbel chose when the run began still holds, on whatever machine it goes on."""
    if not has_work(run):
        return recipe.for_training()
    before = {"compile": False, **run.settings()}  # Runs of 0.1.0 were not compiled, and do not say so.
    if (last_command := run.path / "recipe.yaml").exists():
        before["keep_optimizer"] = read_yaml(last_command).get("keep_optimizer", before["keep_optimizer"])
    setup = recipe.continuing(before, ["keep_optimizer", *PAPER_SETTINGS]).for_training()
    chosen = [*_CHOSEN, *make_grader(setup.settings).choices(imitates_teacher=False)]
    unset = [name for name in chosen if getattr(setup.settings, name) in (None, "auto")]
    if setup.settings.model not in (None, before["model"]) and "revision" in unset:
        unset.remove("revision")
    return setup.choosing(**{name: before[name] for name in unset})


def check_command(run: Run, plan: Plan, recipe: Recipe, env: Environment) -> None:
    """Refuses settings without effect in a new run, and anything that would change or lose the work of an old one."""
    if not has_work(run):
        given = changed_among(recipe.given, plan.settings, plan.setup.env_settings)
        return refuse_idle(given, {**idle_settings(plan.settings), **env.idle_settings()})
    values, now = plan.setup.values(), _fingerprint(plan, env)
    before = replace(run.fingerprint(), template=recorded_template(run))
    free = [*FREE_TO_CHANGE, *(name for name in values if name.endswith(("_url", "_key_env")))]
    refuse_changed_settings(run.path, run.info()["settings"], values, free, now)
    before.refuse_other(run.path, now, values)
    before.refuse_other_scoring(run.path, now, env.name)
    _check_checkpoints(run, plan.settings)


def _check_checkpoints(run: Run, settings: TrainSettings) -> None:
    checkpoints, latest = run.checkpoints, run.checkpoints.latest
    needed = [0] if settings.warm_start_steps and (latest or run.metrics()) else []
    needed += [saved] if (saved := _last_saved(run)) > latest else []
    if gone := [checkpoints.path(step) for step in needed if not checkpoints.path(step).exists()]:
        raise UserError(
            f"The checkpoint {gone[-1]} is gone, and going on without it would erase the run's history; "
            "restore it, or pass a new --out."
        )
    if settings.steps < latest:
        raise UserError(f"{run.path} has reached step {latest}, so --steps cannot be {settings.steps}; raise it.")
    if 0 < latest < settings.steps and not (checkpoints.path(latest) / OPTIMIZER).exists():
        raise UserError(
            f"{checkpoints.path(latest)} has no optimizer state to continue from; restore it, or pass a new --out."
        )


def _last_saved(run: Run) -> int:
    """Returns the last saved step. For format version 1, that is the last one that was due and was not cut short."""
    if (noted := run.checkpoints.last_saved) is not None:
        return noted
    settings, cut_short = run.info()["settings"], {path.name for path in run.checkpoints.folder.glob(".*.partial")}
    logged = [line["step"] for line in run.metrics() if f".step_{line['step']}.partial" not in cut_short]
    return max((step for step in logged if step % settings["save_every"] == 0 or step == settings["steps"]), default=0)


def begin(run: Run, plan: Plan, recipe: Recipe, env: Environment) -> None:
    """Writes down what the run is, and forgets any steps that were logged after its last checkpoint."""
    values, checkpoints = plan.setup.values(), run.checkpoints
    run.describe(values, _fingerprint(plan, env), anew=not has_work(run))
    run.write_recipe({**values, "test": recipe.test_values()})
    if game := env.example_game:
        tested = merge(values, {name: value for name, value in recipe.test.items() if name != "mode"})
        AgentSpec.of(tested, task_prompt(game, plan.settings, plan.chat), game.grammar).write(run.path)
    checkpoints.note_saved(checkpoints.latest)
    run.rewind(checkpoints.latest)
    if checkpoints.latest == plan.settings.steps:
        checkpoints.promote(plan.settings.steps)


def _fingerprint(plan: Plan, env: Environment) -> Fingerprint:
    imitated = episode_files(plan.settings.warm_start_from) if plan.settings.warm_start_from else []
    return Fingerprint.of(plan.setup, env, plan.source.fingerprint(), plan.chat.fingerprint, imitated)
