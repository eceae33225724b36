"""Explore rooms, fetch things, and bring each back. The agent's own moves decide what it sees, so it needs a map."""

import random
import re
from collections import deque

from pydantic import Field

from abbel_cli import Action, Episode, Game, Observation, Posterior, Score, Task
from abbel_cli.tasks.recall.base import RecallEnvironment

HOME = "hall"
ROOMS = ("kitchen", "garden", "office", "garage", "bedroom", "cellar", "attic", "library", "shed")
THINGS = ("key", "lamp", "book", "coin", "rope", "map", "cup", "hat", "bell")
_TEACHERS_SHARE = 0.75


class Maze(RecallEnvironment):
    """Fetch things from the rooms of a house, one after another."""

    class Settings(RecallEnvironment.Settings):
        rooms: int = Field(5, ge=2, le=len(ROOMS), description="Rooms besides the hall.")

    settings: Settings

    def generate(self, rng: random.Random) -> Task:
        """Generates a tree of rooms, and as many errands as the teacher runs in three quarters of the turns."""
        rooms, doors = rng.sample(ROOMS, self.settings.rooms), {HOME: list[str]()}
        for room in rooms:
            parent = rng.choice(list(doors))
            doors[parent], doors[room] = sorted([*doors[parent], room]), [parent]
        things = dict(zip(rooms, rng.sample(THINGS, len(rooms))))
        errands = [things[rng.choice(rooms)] for _ in range(self.settings.turns // 2)]
        game = MazeGame({"doors": doors, "things": things, "errands": errands}, self.settings.turns)
        for _ in range(int(self.settings.turns * _TEACHERS_SHARE)):
            game.move(game.teacher_action(rng).text)
        return {"doors": doors, "things": things, "errands": errands[: game.done]} if game.done else self.generate(rng)

    def start(self, task: Task, rng: random.Random) -> Game:
        return MazeGame(task, self.settings.turns)


class MazeGame(Game):
    instructions = (
        f"You are in a house, and start in the {HOME}. Each turn, name a room that a door leads to. "
        "Entering a room picks up the thing that you are to fetch, if it is there. "
        f"Bring it to the {HOME}, and you are sent for the next."
    )
    action_format = "Put the room inside <action></action>."
    invalid_spends_turn = True

    def __init__(self, task: Task, turns: int) -> None:
        self.doors, self.things, self.errands, self.max_turns = task["doors"], task["things"], task["errands"], turns
        self.task = f"The {HOME} has doors to: {', '.join(self.doors[HOME])}."
        self.at, self.seen, self.is_carrying, self.done = HOME, {HOME}, False, 0

    def hint(self) -> str:
        return f"Bring it to the {HOME}." if self.is_carrying else f"Fetch the {self.errands[self.done]}."

    def move(self, room: str) -> None:
        self.at = room
        self.seen.add(room)
        self.done += self.is_carrying and room == HOME
        self.is_carrying = room != HOME and (self.is_carrying or self.things[room] == self.errands[self.done])

    async def step(self, action: Action) -> Observation:
        named = [word for word in re.findall(r"\w+", action.text.lower()) if word in (HOME, *ROOMS)]
        if len(named) != 1 or named[0] not in self.doors[self.at]:
            return Observation(f"No door leads there. {self._view()}", valid=False)
        self.move(named[0])
        return Observation(self._view(), done=self.done == len(self.errands))

    def _view(self) -> str:
        thing = f", with a {self.things[self.at]}" if self.at != HOME else ""
        return f"You are in the {self.at}{thing}. Doors: {', '.join(self.doors[self.at])}."

    async def score(self, episode: Episode) -> Score:
        return Score(self.done / len(self.errands), self.done == len(self.errands), {"errands": self.done})

    def posterior(self) -> Posterior:
        """Returns where the agent is, and each room that it has seen, with its thing and its doors."""
        known = {
            room: [*([self.things[room]] if room != HOME else []), *self.doors[room]] for room in sorted(self.seen)
        }
        return Posterior({"at": [self.at], **known}, [HOME, *ROOMS, *THINGS])

    def teacher_action(self, rng: random.Random) -> Action:
        """Heads for the hall with the thing, else for its room if that is known, else for the nearest unseen one."""
        goals = {HOME} if self.is_carrying else {r for r in self.seen if self.things.get(r) == self.errands[self.done]}
        paths = deque([self.at, room] for room in self.doors[self.at])
        while (path := paths.popleft())[-1] not in (goals or self.doors.keys() - self.seen):
            paths += ([*path, room] for room in self.doors[path[-1]] if room != path[-2] and path[-1] in self.seen)
        return Action("action", path[1])
