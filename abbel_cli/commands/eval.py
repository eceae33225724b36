from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import console, print_json, run_plain, summary_tables
from abbel_cli.commands.options import (
    Json,
    Out,
    TrustCode,
    Vary,
    app_for,
    positionals,
    schemas_for,
    value_of,
    variations,
)
from abbel_cli.commands.ranks import COMMAND_LINE, Gpus, run_on_ranks
from abbel_cli.commands.report import By
from abbel_cli.core.settings import EvalSettings
from abbel_cli.runs.folder import Run
from abbel_cli.runs.recipe import Recipe, load_recipe
from abbel_cli.util.errors import UserError


def build(args: list[str]) -> typer.Typer:
    args[:] = _one_flag_each("--ckpts", args)
    COMMAND_LINE[:] = ["eval", *args]
    return app_for(evaluate, *schemas_for(EvalSettings, recipe_named_in(args), args))


def _one_flag_each(flag: str, args: list[str]) -> list[str]:
    """Lets `--ckpts runs/*` work: the folders that follow its value are values too."""
    spread: list[str] = []
    for argument in args:
        follows = (
            spread[-2:-1] == [flag] and not argument.startswith("-") and ("/" in argument or Path(argument).is_dir())
        )
        spread += [flag, argument] if follows and not Path(argument.partition(":")[0]).is_file() else [argument]
    return spread


def recipe_named_in(args: list[str]) -> Recipe | None:
    """Returns the recipe whose environment's settings become flags: the TARGET's, or else that of the run."""
    trust = "--trust-code" in args
    if named := positionals(args):
        return load_recipe(named[0], trust)
    paths = [
        Path(path)
        for place in range(len(args))
        for flag in ("--ckpts", "--model")
        if (path := value_of(flag, args[place:]))
    ]
    for folder in paths:
        run = Run.holding(folder)[0] or Run(folder)
        if run.exists:
            return run.recipe(trust)
    return None


def evaluate(
    target: Annotated[str | None, typer.Argument(help="An environment or a recipe. A run supplies its own.")] = None,
    ckpts: Annotated[list[Path] | None, typer.Option(help="Run folders, or checkpoints.")] = None,
    steps: Annotated[str | None, typer.Option(help="Only these steps of each run, such as 0,20,40.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Follow the runs until their training ends.")] = False,
    vary: Vary = None,
    by: By = None,
    out: Out = None,
    gpus: Gpus = 1,
    trust_code: TrustCode = False,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """Evaluate a run's starting model and checkpoints, or one --model, on the same seeded test tasks."""
    from abbel_cli.evaluation import sweep
    from abbel_cli.reporting.breakdown import breakdown

    request = sweep.EvalRequest(target, ckpts or (), _numbers(steps), flags, out, watch, trust_code, variations(vary))
    result = run_on_ranks(gpus, lambda progress, ranks: sweep.evaluate(request, progress, ranks))
    rows = run_plain(lambda progress: breakdown(result.folders, by, progress)) if by and result.rows else result.rows
    if json:
        print_json(rows)
    elif rows:
        console().print(summary_tables(rows))
        console().print(f"Saved in {', '.join(map(str, result.folders))}.", soft_wrap=True)
    if result.problems:
        raise UserError("\nError: ".join(result.problems))


def _numbers(steps: str | None) -> list[int]:
    with suppress(ValueError):
        return [int(step) for step in (steps or "").replace(",", " ").split()]
    raise UserError(f"--steps cannot be {steps!r}; list step numbers, such as 0,20,40.")
