"""Entries overwrite and add to a few accounts, and then the balances are asked. Copying without updating fails."""

import random
import re
from collections.abc import Mapping
from string import ascii_uppercase, digits

from pydantic import Field

from abbel_cli import Action, Game, Posterior, Task
from abbel_cli.tasks.recall.base import RecallEnvironment, StreamGame, StreamSettings

_MOST = 9


class Ledger(RecallEnvironment):
    """Give the balances of some accounts, after a stream of entries."""

    class Settings(StreamSettings):
        accounts: int = Field(3, ge=2, le=8, description="Accounts, each of which holds 0 to 9.")

    settings: Settings

    def generate(self, rng: random.Random) -> Task:
        """Generates entries, in which one account is overwritten in the first half and only added to afterwards."""
        turns, names = self.settings.turns, list(ascii_uppercase[: self.settings.accounts])
        dormant, last = rng.choice(names), rng.randrange(turns // 2)
        balances, entries = dict.fromkeys(names, 0), list[str]()
        while len(entries) < turns:
            name = dormant if len(entries) == last else rng.choice(names)
            is_dormant, room = name == dormant and len(entries) > last, _MOST - balances[name]
            if is_dormant and (not room or rng.random() > 4 / turns):  # Or a long stream would always fill it up.
                continue
            if len(entries) != last and room and (is_dormant or rng.random() < 0.5):
                entries.append(f"Add {rng.randint(1, min(room, 3))} to {name}.")
            else:
                entries.append(f"Set {name} to {rng.randint(0, _MOST)}.")
            _apply(entries[-1], balances)
        return {"entries": entries, "balances": balances}

    def start(self, task: Task, rng: random.Random) -> Game:
        return LedgerGame(task, self.settings.passive)

    def baselines(self) -> Mapping[str, float]:
        return {"random_success": 10.0**-self.settings.accounts}


def _apply(entry: str, balances: dict[str, int]) -> None:
    verb, first, _, second = entry.removesuffix(".").split()
    balances |= {second: balances[second] + int(first)} if verb == "Add" else {first: int(second)}


class LedgerGame(StreamGame):
    instructions = (
        "You are shown a ledger's entries one at a time. Every account starts at 0. Then you give the balances."
    )
    action_format = "Put next, or at the end the balances in order with spaces between, inside <action></action>."

    def __init__(self, task: Task, passive: bool) -> None:
        super().__init__(task["entries"], passive)
        self.balances, self.final = dict.fromkeys(task["balances"], 0), list(map(str, task["balances"].values()))
        self.question, self.reference = f"What is in {', '.join(self.balances)}?", " ".join(self.final)

    def take_in(self, line: int) -> None:
        _apply(self.lines[line], self.balances)

    async def score_answer(self, action: Action) -> float:
        """Returns the share of the balances that are right."""
        given = re.findall(r"-?\d+", action.text)
        return sum(map(str.__eq__, given, self.final)) / len(self.final) if len(given) == len(self.final) else 0.0

    def posterior(self) -> Posterior:
        return Posterior({name: [str(balance)] for name, balance in self.balances.items()}, digits)

    def teacher_answer(self) -> str:
        return " ".join(map(str, self.balances.values()))
