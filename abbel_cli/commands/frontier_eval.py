from collections.abc import Mapping
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import console, print_json, run_live, summary_tables
from abbel_cli.commands.options import Json, Out, app_for, positionals
from abbel_cli.core.settings import EvalSettings
from abbel_cli.evaluation.frontier import DEFAULTS, MODES, FrontierRequest, call_bounds, frontier_eval, load_game
from abbel_cli.tasks.games.simulated import TwentyQuestions
from abbel_cli.tasks.games.wordle import Wordle

_FOR_LOCAL_MODELS = ("revision", "engine", "precision", "max_prompt_tokens", "reasoning_budget")


def build(args: list[str]) -> typer.Typer:
    games = [load_game(target).env_class for target in positionals(args)] or [Wordle, TwentyQuestions]
    return app_for(
        evaluate, EvalSettings, *(game.Settings for game in games), hide=_FOR_LOCAL_MODELS, defaults=DEFAULTS
    )


def evaluate(
    games: Annotated[list[str], typer.Argument(metavar="GAME...", help="Games' names, PAPRIKA files or recipes.")],
    model: Annotated[list[str] | None, typer.Option(help="As the server names them. Repeat it, or use commas.")] = None,
    mode: Annotated[list[str] | None, typer.Option(help=f"Likewise; by default {','.join(MODES)}.")] = None,
    belief_words: Annotated[int | None, typer.Option(min=1, help="Ask for beliefs of at most this many words.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the most calls that it can make, and make none.")
    ] = False,
    out: Out = None,
    json: Json = False,
    *,
    flags: Mapping[str, Any],
) -> None:
    """Evaluate hosted models on the games, in each mode, on the same seeded instances."""

    request = FrontierRequest(games, _listed(model), _listed(mode) or MODES, flags, belief_words, out)
    rows = run_live(lambda progress: (call_bounds if dry_run else frontier_eval)(request, progress))
    if json:
        return print_json(rows)
    console().print(summary_tables(rows))
    if dry_run:
        console().print(f"At most {sum(row['max_calls'] for row in rows):,} calls. Nothing was sent.")
    else:
        console().print(f"Saved in {request.folder}; `abbel report {request.folder}` draws it.", soft_wrap=True)


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]
