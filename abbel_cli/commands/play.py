from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from abbel_cli.commands.eval import recipe_named_in
from abbel_cli.commands.options import Json, TrustCode, app_for
from abbel_cli.runs.folder import Run
from abbel_cli.settings.recipe import load_recipe
from abbel_cli.settings.schema import EvalSettings


def build(args: list[str]) -> typer.Typer:
    recipe = recipe_named_in(args)
    hidden = ("episodes", "concurrency", "wandb", "wandb_project")
    return app_for(play, EvalSettings, *([recipe.env_class.Settings] if recipe else []), hide=hidden)


def play(
    target: Annotated[str, typer.Argument(help="An environment, a recipe, or a run, whose latest checkpoint plays.")],
    human: Annotated[
        bool, typer.Option("--human", help="Play it yourself. The default when no model is named.")
    ] = False,
    task: Annotated[int, typer.Option(min=0, help="Which of the seeded test tasks.")] = 0,
    trust_code: TrustCode = False,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """One episode, live, by a model or by you."""
    from abbel_cli.commands.display import LiveProgress, console, print_json, printable
    from abbel_cli.commands.keyboard import KeyboardPlayer, Narrator
    from abbel_cli.evaluation.one_episode import play_one
    from abbel_cli.interrupts import run_interruptibly

    recipe, screen = load_recipe(target, trust_code), console(stderr=json)
    if Run(Path(target)).exists:
        flags = {"model": target, **flags}
    human = human or not (flags.get("model") or recipe.values.get("model"))
    if human:
        flags = {"mode": "full", **flags}
    player = (lambda settings: KeyboardPlayer(settings, screen)) if human else None
    narrator = Narrator(screen, replies=not human)
    episode = run_interruptibly(play_one(recipe, flags, LiveProgress(), task, narrator, player))
    outcome = "Success" if episode.success else f"No success ({episode.end.replace('_', ' ')})"
    screen.print(printable(f"\n{outcome}, reward {episode.reward:.3g}. The task was {episode.task}"), style="bold")
    if json:
        print_json(episode.model_dump(mode="json"))
