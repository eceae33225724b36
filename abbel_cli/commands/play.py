"""`abbel play`: shows an episode as it happens, and lets the person at the keyboard be its player."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from abbel_cli.agent.episode import Observer
from abbel_cli.commands.display import LiveProgress, console, print_json, printable
from abbel_cli.commands.eval import recipe_named_in
from abbel_cli.commands.options import Json, TrustCode, app_for, schemas_for
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.prompts import BELIEF_TAG, Grammar
from abbel_cli.core.records import Call, Kind, Message, Reply, Turn
from abbel_cli.core.settings import EvalSettings, PlaySettings
from abbel_cli.envs.base import Game
from abbel_cli.runs.folder import Run
from abbel_cli.runs.recipe import load_recipe
from abbel_cli.util.interrupts import run_interruptibly


def build(args: list[str]) -> typer.Typer:
    hidden = ("episodes", "concurrency", "wandb", "wandb_project")
    return app_for(play, *schemas_for(EvalSettings, recipe_named_in(args), args), hide=hidden)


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
    from abbel_cli.evaluation.one_episode import play_one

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


@dataclass
class Narrator(Observer):
    screen: Console
    replies: bool

    def on_call(self, call: Call) -> None:
        if self.replies:
            self.screen.print(
                printable("\n".join([f"{call.kind}> {call.reply}", *map(str, call.tool_calls)])),
                style="cyan" if call.kind == "action" else "yellow",
            )

    def on_turn(self, turn: Turn) -> None:
        self.screen.print(printable(turn.observation), style="green" if turn.valid else "red")


@dataclass
class KeyboardPlayer:
    """Tags are optional: a bare line is an action of the game's first kind."""

    settings: PlaySettings
    screen: Console
    counter: TokenCounter = field(default_factory=TokenCounter)
    briefed: bool = False

    async def reply(self, kind: Kind, messages: list[Message], seed: int, game: Game) -> Reply:
        grammar = game.grammar if kind == "action" else Grammar((BELIEF_TAG,))
        tags = grammar.tags
        briefing = [] if self.briefed else [game.instructions, game.task, game.action_format if len(tags) > 1 else ""]
        self.briefed = True
        for text in filter(None, [*briefing, game.hint() if kind == "action" else ""]):
            self.screen.print(printable(text))
        line = self.screen.input(f"{tags[0]}> ", markup=False)
        return self.settings.prompts.typed(line, grammar)
