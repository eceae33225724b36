import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import console, print_json
from abbel_cli.commands.options import Json, Out, TrustCode, app_for, positionals, schemas_for
from abbel_cli.commands.ranks import COMMAND_LINE, Gpus, run_on_ranks
from abbel_cli.core.settings import TrainSettings
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.util.yaml_file import to_yaml


def build(args: list[str]) -> typer.Typer:
    COMMAND_LINE[:] = ["train", *args]
    recipe = load_recipe(named[0], "--trust-code" in args) if (named := positionals(args)) else None
    defaults = {**recipe.env_class.defaults, **recipe.values} if recipe else {}
    return app_for(train, *schemas_for(TrainSettings, recipe, args), defaults=defaults)


def train(
    target: Annotated[str, typer.Argument(help="An environment, a shipped recipe, a recipe file, or file.py:Class.")],
    out: Out = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and print the settings, and write nothing.")
    ] = False,
    gpus: Gpus = 1,
    trust_code: TrustCode = False,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """Train a model with GRPO. With a TARGET, --help lists that environment's settings too."""
    recipe = load_recipe(target, trust_code).overridden(flags)
    recipe.check()

    from abbel_cli.training.job import train as run_training

    result = run_on_ranks(gpus, lambda progress, ranks: run_training(recipe, out, progress, dry_run, ranks))
    if json:
        print_json(result)
    elif dry_run:
        print(to_yaml(result["settings"]), end="")
    else:
        trust = " --trust-code" if ":" in result["settings"]["env"] + result["settings"]["mode"] else ""
        console().print(
            f"Done. Evaluate it with: abbel eval --ckpts {shlex.quote(result['run'])}{trust}", soft_wrap=True
        )
