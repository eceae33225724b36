import shlex
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import LiveProgress, console, facts_table, print_json, printable
from abbel_cli.commands.options import Json, TrustCode, app_for, positionals
from abbel_cli.envs.base import Environment
from abbel_cli.envs.registry import installed
from abbel_cli.runs.recipe import load_recipe, shipped_recipes


def build(args: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, help="List, scaffold and check environments.")
    app.command("list")(list_environments)
    app.command()(new)
    named = positionals(args[1:]) if args[:1] == ["check"] else []
    own = load_recipe(named[0], "--trust-code" in args).env_class.Settings if named else Environment.Settings
    return app_for(check, own, within=app)


def list_environments(json: Json = False) -> None:
    """The environments that have a name, and the shipped recipes."""

    environments, recipes = installed(), list(shipped_recipes())
    if json:
        return print_json({"environments": environments, "recipes": recipes})
    console().print(facts_table({printable(name): printable(place) for name, place in environments.items()}))
    console().print(f"\nRecipes: {', '.join(recipes)}")


def new(name: Annotated[Path, typer.Argument(help="Such as my_game, or envs/my_game.")], json: Json = False) -> None:
    """Write NAME.py and NAME.yaml: a small environment, and a recipe that trains it."""
    from abbel_cli.envs.scaffold import write_scaffold

    code, recipe = write_scaffold(name)
    if json:
        return print_json({"environment": code, "recipe": recipe})
    quoted = shlex.quote(str(recipe))
    print(f"Wrote {code} and {recipe}. Next:\n  abbel env check {quoted}\n  abbel train {quoted}")


def check(
    target: Annotated[str, typer.Argument(help="An environment, a recipe, or file.py:Class.")],
    action: Annotated[list[str] | None, typer.Option(help="A legal action to play; repeat it for several.")] = None,
    check_tasks: Annotated[int, typer.Option(min=1, help="Tasks to play, four times each.")] = 8,
    check_timeout: Annotated[float, typer.Option(min=0.01, max=86400, help="Seconds that one turn may take.")] = 60,
    trust_code: TrustCode = False,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """Play an environment without a model, and name each rule that it breaks. Its tools really run."""
    from abbel_cli.checks.environment import check_environment

    setup = load_recipe(target, trust_code).overridden(flags).for_training()
    with redirect_stdout(sys.stderr):
        findings = check_environment(setup, LiveProgress(), check_tasks, check_timeout, action or ())
    if json:
        print_json(asdict(findings))
    else:
        lines = [f"Broken: {rule}: {evidence}" for rule, evidence in findings.broken.items()]
        lines = lines or [f"{setup.env_class.name} broke no rule in {findings.episodes} episodes."]
        print(printable("\n".join([*lines, *findings.notes])))
    if findings.broken:
        raise typer.Exit(1)
