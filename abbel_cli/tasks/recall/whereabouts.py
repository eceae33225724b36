"""People move between rooms among filler, and one of them is asked about. A window forgets who moved early."""

import random
import re
from collections.abc import Mapping
from typing import Literal

from pydantic import Field

from abbel_cli import Action, Game, Posterior, Task
from abbel_cli.tasks.recall.base import RecallEnvironment, StreamGame, StreamSettings

PEOPLE = ("Anna", "Ben", "Carl", "Dora", "Emma", "Fred")
ROOMS = ("kitchen", "garden", "office", "hall", "garage", "bedroom", "cellar", "attic")
_FILLER = ("It rained.", "A dog barked.", "The phone rang.", "A door slammed.", "The clock struck.")
_UNKNOWN = "?"


class Whereabouts(RecallEnvironment):
    """Say where someone is, after a stream of moves."""

    class Settings(StreamSettings):
        people: int = Field(3, ge=2, le=len(PEOPLE), description="People who move.")
        question: Literal["first", "last"] = Field("last", description="Whether the agent knows whom to follow.")
        filler: float = Field(0.2, ge=0, lt=1, description="The share of lines in which nobody moves.")
        moved_within: float = Field(
            0.5, gt=0, le=1, description="The share of the stream in which the asked person moves for the last time."
        )
        teacher: Literal["exact", "careless", "inattentive"] = Field(
            "exact", description="A careless teacher keeps one move at random; an inattentive one misses half of them."
        )

    settings: Settings

    def generate(self, rng: random.Random) -> Task:
        settings = self.settings
        asked, *others = rng.sample(PEOPLE[: settings.people], settings.people)
        last = rng.randrange(max(round(settings.turns * settings.moved_within), 1))

        def line(place: int) -> str:
            if place != last and rng.random() < settings.filler:
                return rng.choice(_FILLER)
            who = asked if place == last else rng.choice([asked, *others] if place < last else others)
            return f"{who} went to the {rng.choice(ROOMS)}."

        return {"asked": asked, "lines": [line(place) for place in range(settings.turns)]}

    def start(self, task: Task, rng: random.Random) -> Game:
        return WhereaboutsGame(self.settings, task, rng)

    def baselines(self) -> Mapping[str, float]:
        return {"random_success": 1 / len(ROOMS)}


class WhereaboutsGame(StreamGame):
    instructions = "You are told, one line at a time, how people move between rooms. Then you say where one of them is."
    action_format = "Put next, or at the end the room, inside <action></action>."

    def __init__(self, settings: Whereabouts.Settings, task: Task, rng: random.Random) -> None:
        super().__init__(task["lines"], settings.passive)
        self.asked, self.rng, self.teacher = task["asked"], rng, settings.teacher
        self.question = f"Where is {self.asked}?"
        self.task = f"Find {self.asked}." if settings.question == "first" else ""
        self.moves = [re.fullmatch(r"(\w+) went to the (\w+)\.", line) for line in self.lines]
        self.reference = next(move[2] for move in reversed(self.moves) if move and move[1] == self.asked)
        self.places = dict.fromkeys([self.asked] if self.task else PEOPLE[: settings.people], _UNKNOWN)
        self.kept = {self.asked: _UNKNOWN} if self.teacher == "careless" else dict(self.places)
        """What the teacher remembers."""

    def take_in(self, line: int) -> None:
        if move := self.moves[line]:
            news = {move[1]: move[2]} if move[1] in self.places else {}
            self.places |= news
            if self.teacher == "careless":
                is_kept = _UNKNOWN in self.kept.values() or self.rng.random() < 0.5
                self.kept = {move[1]: move[2]} if is_kept else self.kept
            elif self.teacher == "exact" or self.rng.random() < 0.5:
                self.kept |= news

    async def score_answer(self, action: Action) -> float:
        return float([word for word in re.findall(r"\w+", action.text.lower()) if word in ROOMS] == [self.reference])

    def posterior(self) -> Posterior:
        return Posterior({person: [room] for person, room in self.places.items()}, [*ROOMS, _UNKNOWN])

    def teacher_belief(self) -> str:
        return "\n".join(f"{person}: {room}" for person, room in self.kept.items())

    def teacher_answer(self) -> str:
        return self.kept.get(self.asked, next(iter(self.kept.values())))
