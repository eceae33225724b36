import typer

from abbel_cli.commands.prepare import colbench, games, qa, wiki18


def build(args: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, help="Download a dataset, or convert local files.")
    for name, module in {"qa": qa, "wiki18": wiki18, "colbench": colbench, "games": games}.items():
        app.command(name)(module.prepare)
    return app
