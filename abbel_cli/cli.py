"""The `abbel` command. A subcommand's module is imported only when it is used, so that help is instant."""

import errno
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from pkgutil import resolve_name
from traceback import format_exception
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from abbel_cli.util.errors import AbbelError
from abbel_cli.util.secrets import MaskedStream, mask

COMMANDS = {
    "train": ("train:build", "Train a model on an environment or a recipe."),
    "eval": ("eval:build", "Evaluate a run's checkpoints, or one model."),
    "sweep-eval": ("eval:build", "The same as eval."),
    "study": ("study:build", "Train and evaluate several settings on several seeds, and compare them."),
    "frontier-eval": ("frontier_eval:build", "Evaluate hosted models on the games, in each mode."),
    "report": ("report:report", "Write tables, figures and an HTML page for runs or evaluations."),
    "play": ("play:build", "Watch one episode, or play it yourself."),
    "export": ("export:export", "Write a checkpoint as a plain model, with its mode and prompts."),
    "serve": ("serve:build", "Give any agent a memory, behind an OpenAI-compatible endpoint."),
    "env": ("env:build", "List, scaffold and check environments."),
    "prepare-data": ("prepare_data:build", "Download or convert a dataset."),
    "retriever": ("retriever:build", "Start, stop and query a background retrieval server."),
    "serve-retriever": ("retriever:build_server", "Run the retrieval server in the foreground."),
    "bench": ("bench:build", "Time training steps on this machine, by phase."),
    "doctor": ("doctor:doctor", "Show what is installed, what fits in memory, and what to do next."),
}


def build_command(name: str, args: list[str]) -> typer.Typer:
    """Imports a command's module and builds its app. The flags may depend on the arguments."""
    from abbel_cli.commands.options import app_for

    function = resolve_name(f"abbel_cli.commands.{COMMANDS[name][0]}")
    return function(args) if function.__name__.startswith("build") else app_for(function)


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name:
            with suppress(AbbelError) if ctx.resilient_parsing else nullcontext():  # Tab completion shows no errors.
                command = typer.main.get_command(build_command(name, rest))
        return name, command, rest


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(version("abbel"))
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True, help="Show the version."),
) -> None:
    """Train and evaluate LLM agents that act from a short written belief instead of a growing history."""


def main(args: list[str] | None = None) -> None:
    sys.excepthook = lambda *failure: typer.echo(mask("".join(format_exception(*failure))), nl=False, err=True)
    with redirect_stdout(MaskedStream(sys.stdout)), redirect_stderr(MaskedStream(sys.stderr)):  # type: ignore[type-var]
        _run(args)


def _run(args: list[str] | None) -> None:
    try:
        app(args, prog_name="abbel")
    except AbbelError as error:
        typer.echo(f"Error: {error}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        advice = "; free some, and repeat the command." if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
        typer.echo(f"Error: {error}{advice}", err=True)
        sys.exit(1)
