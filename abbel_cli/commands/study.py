from collections.abc import Mapping
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import run_live
from abbel_cli.commands.options import Json, Out, TrustCode, Vary, app_for, positionals, schemas_for, variations
from abbel_cli.commands.report import report
from abbel_cli.core.settings import EvalSettings, TrainSettings
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.studies.design import design_study
from abbel_cli.util.errors import UserError


def build(args: list[str]) -> typer.Typer:
    recipe = load_recipe(named[0], "--trust-code" in args) if (named := positionals(args)) else None
    return app_for(study, EvalSettings, *schemas_for(TrainSettings, recipe, args), hide=["seed"])


def study(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help="Environments or recipes to compare.")],
    vary: Vary = None,
    seeds: Annotated[str | None, typer.Option(help="The training seeds, such as 1,2,3.")] = None,
    test_vary: Vary = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Runs at once; by default, as many as fit.")] = None,
    gpus: Annotated[int, typer.Option(min=1, help="GPUs for each run.")] = 1,
    out: Out = None,
    trust_code: TrustCode = False,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """Train every combination on each seed, evaluate all on the same tasks, and write one report."""
    listed = seeds.replace(",", " ").split() if seeds else ()
    recipes = [load_recipe(target, trust_code) for target in targets]
    design = design_study(recipes, flags, variations(vary), listed, variations(test_vary))
    from abbel_cli.studies.job import run_study

    result = run_live(lambda progress: run_study(design, out, progress, workers, gpus))
    report(result.folders, out=result.report, json=json)
    if result.problems:
        raise UserError("\nError: ".join(result.problems))
