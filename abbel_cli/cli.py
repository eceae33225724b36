"""The `abbel` command. A subcommand's module is imported only when it is used, so that help is instant."""

import errno
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout, suppress
from importlib import import_module
from traceback import format_exception
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from abbel_cli.errors import AbbelError
from abbel_cli.secrets import MaskedStream, mask

COMMANDS = {
    "train": ("train", "Train a model on an environment or a recipe."),
    "eval": ("eval", "Evaluate a run's checkpoints, or one model."),
    "sweep-eval": ("eval", "The same as eval."),
    "frontier-eval": ("frontier_eval", "Evaluate hosted models on the games, in each mode."),
    "report": ("report", "Write tables, figures and an HTML page for runs or evaluations."),
    "play": ("play", "Watch one episode, or play it yourself."),
    "export": ("export", "Merge a LoRA checkpoint into a plain model."),
    "env": ("env", "List, scaffold and check environments."),
    "prepare-data": ("prepare_data", "Download or convert a dataset."),
    "retriever": ("retriever", "Start, stop and query a background retrieval server."),
    "serve-retriever": ("serve_retriever", "Run the retrieval server in the foreground."),
    "bench": ("bench", "Time training steps on this machine, by phase."),
    "doctor": ("doctor", "Show what is installed, what fits in memory, and what to do next."),
}


class _LazyGroup(TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        """Each module has `build(args)`, which returns its Typer app: the flags may depend on the TARGET."""
        name, command, rest = super().resolve_command(ctx, args)
        if name:
            module = import_module(f"abbel_cli.commands.{COMMANDS[name][0]}")
            with suppress(AbbelError) if ctx.resilient_parsing else nullcontext():  # Tab completion shows no errors.
                command = typer.main.get_command(module.build(rest))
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
