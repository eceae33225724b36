import shlex
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from abbel_cli.commands.options import Json, Out, TrustCode, app_for, positionals
from abbel_cli.commands.ranks import COMMAND_LINE, Gpus, run_on_ranks
from abbel_cli.settings.recipe import load_recipe
from abbel_cli.settings.schema import TrainSettings


def build(args: list[str]) -> typer.Typer:
    COMMAND_LINE[:] = ["train", *args]
    if not (named := positionals(args)):
        return app_for(train, TrainSettings)
    recipe = load_recipe(named[0], "--trust-code" in args)
    return app_for(
        train, TrainSettings, recipe.env_class.Settings, defaults={**recipe.env_class.defaults, **recipe.values}
    )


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

    from abbel_cli.commands.display import console, print_json
    from abbel_cli.settings.yaml_file import to_yaml
    from abbel_cli.training.job import train as run_training

    result = run_on_ranks(gpus, lambda progress: run_training(recipe, out, progress, dry_run))
    if json:
        print_json(result)
    elif dry_run:
        print(to_yaml(result["settings"]), end="")
    else:
        trust = " --trust-code" if ":" in result["settings"]["env"] else ""
        console().print(
            f"Done. Evaluate it with: abbel eval --ckpts {shlex.quote(result['run'])}{trust}", soft_wrap=True
        )
