"""Showing an episode as it happens, and letting the person at the keyboard be its player."""

from dataclasses import dataclass, field

from rich.console import Console

from abbel_cli.agent.episode import Observer
from abbel_cli.agent.prompts import BELIEF_TAG, Grammar
from abbel_cli.agent.records import Call, Kind, Message, Reply, Turn
from abbel_cli.commands.display import printable
from abbel_cli.engines.base import Ruler
from abbel_cli.envs.base import Game
from abbel_cli.settings.schema import PlaySettings


@dataclass
class Narrator(Observer):
    screen: Console
    replies: bool

    def on_call(self, call: Call) -> None:
        if self.replies:
            self.screen.print(
                printable(f"{call.kind}> {call.reply}"), style="cyan" if call.kind == "action" else "yellow"
            )

    def on_turn(self, turn: Turn) -> None:
        self.screen.print(printable(turn.observation), style="green" if turn.valid else "red")


@dataclass
class KeyboardPlayer:
    """Tags are optional: a bare line is an action of the game's first kind."""

    settings: PlaySettings
    screen: Console
    ruler: Ruler = field(default_factory=Ruler)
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
