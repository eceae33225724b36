from collections.abc import Mapping
from typing import Any

import typer

from abbel_cli.commands.options import app_for
from abbel_cli.progress import Progress
from abbel_cli.retrieval.settings import ServerSettings
from abbel_cli.settings.recipe import validate


def build(args: list[str]) -> typer.Typer:
    return app_for(serve_retriever, ServerSettings)


def serve_retriever(*, flags: Mapping[str, Any]) -> None:
    """Serve a corpus on POST /retrieve until interrupted. Its index is built first if need be."""
    settings = validate(ServerSettings, flags)
    from abbel_cli.commands.display import run_live
    from abbel_cli.retrieval.server import listen, load_app, serve

    async def load(progress: Progress) -> Any:
        return load_app(settings, progress)

    with listen(settings) as listener:
        app = run_live(load)
        typer.echo(f"Serving {settings.url}/retrieve", err=True)
        serve(app, listener)
