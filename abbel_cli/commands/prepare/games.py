from pathlib import Path
from typing import Annotated

import typer

from abbel_cli.commands.options import Json


def prepare(
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A folder of PAPRIKA config files, or one file, in place of a download."),
    ] = None,
    out: Annotated[Path, typer.Option(help="The folder to write. The games look in the default one.")] = Path(
        "data/games"
    ),
    json: Json = False,
) -> None:
    """The six PAPRIKA games: their instances, and the prompts of their simulators and judges."""
    from abbel_cli.commands.display import console, print_json, run_live
    from abbel_cli.commands.tables import facts_table
    from abbel_cli.data.games_prepare import prepare_games

    games = run_live(lambda progress: prepare_games(source, out, progress))
    if json:
        print_json({"out": str(out), "games": games})
    else:
        sizes = {name: ", ".join(f"{size} {split}" for split, size in splits.items()) for name, splits in games.items()}
        console().print(facts_table(sizes))
        console().print(f"Saved in {out}.", soft_wrap=True)
