import asyncio
from collections.abc import Mapping
from typing import Annotated, Any

import typer

from abbel_cli.commands.display import console, facts_table, print_json, printable, run_live, run_plain
from abbel_cli.commands.options import Json, app_for
from abbel_cli.core.schema import validate
from abbel_cli.retrieval import background
from abbel_cli.retrieval.base import MAX_TOPK, PORT, Hit, ServerSettings
from abbel_cli.util.errors import AbbelError

Port = Annotated[int, typer.Option(min=1, max=65535, help="The server's port.")]
KeyEnv = Annotated[str | None, typer.Option(help="The environment variable with its token, if `up` did not start it.")]


def build(args: list[str]) -> typer.Typer:
    app = typer.Typer(add_completion=False, no_args_is_help=True, help="A retrieval server in the background.")
    app_for(up, ServerSettings, within=app)
    for function in (down, status, search):
        app_for(function, within=app)
    return app


def up(as_json: Json = False, *, flags: Mapping[str, Any]) -> None:
    """Build or reuse the index, start the server, and return once it answers queries."""
    settings = validate(ServerSettings, flags)
    _show(run_live(lambda progress: background.up(settings, progress)), as_json)


def down(port: Port = PORT) -> None:
    """Stop the server that `up` started on this port. Any other process is left alone."""
    stopped = background.down(port)
    typer.echo(f"Stopped the retriever on port {port}." if stopped else f"`up` has no server running on port {port}.")


def status(port: Port = PORT, key_env: KeyEnv = None, as_json: Json = False) -> None:
    """Show what the server holds and has done. The exit status is 1 if none answers."""
    about = asyncio.run(background.status(port, key_env))
    if about is None:
        raise AbbelError(f"No retriever answers on port {port}; start one with `abbel retriever up`.")
    _show(about, as_json)


def search(
    query: Annotated[list[str], typer.Argument(help="The words to search for.")],
    topk: Annotated[int, typer.Option(min=1, max=MAX_TOPK, help="Passages to show.")] = 3,
    port: Port = PORT,
    key_env: KeyEnv = None,
    as_json: Json = False,
) -> None:
    """Show the passages that the server finds for a query."""

    async def ask() -> list[Hit]:
        async with background.client_for(port, key_env) as client:
            return await client.search_once(" ".join(query), topk)

    hits = asyncio.run(ask())
    if as_json:
        return print_json([{"document": hit.passage, "score": hit.score} for hit in hits])
    shown = [f"{rank}. {hit.title} ({hit.score:.3f})\n{hit.text}" for rank, hit in enumerate(hits, 1)]
    console().print(printable("\n\n".join(shown) or "No passage matches."), soft_wrap=True)


def _show(about: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print_json(about)
    console().print(facts_table({printable(name): printable(str(value)) for name, value in about.items()}))


def serve_retriever(*, flags: Mapping[str, Any]) -> None:
    """Serve a corpus on POST /retrieve until interrupted. Its index is built first if need be."""
    settings = validate(ServerSettings, flags)
    from abbel_cli.retrieval.server import listen, load_app, serve

    with listen(settings) as listener:
        app = run_plain(lambda progress: load_app(settings, progress))
        typer.echo(f"Serving {settings.url}/retrieve", err=True)
        serve(app, listener)


def build_server(args: list[str]) -> typer.Typer:
    return app_for(serve_retriever, ServerSettings)
