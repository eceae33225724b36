"""An environment that a tiny random model can learn from: it pays for lower-case letters, whatever the format."""

from abbel_cli.envs.base import Environment, Game, Observation, Score
from abbel_cli.util.errors import ServiceError


class Letters(Environment):
    class Settings(Environment.Settings):
        turns: int = 2
        data: str | None = None
        outage: bool = False

    def tasks(self, split):
        return [{"split": split, "number": number} for number in range(50)]

    def data_files(self):
        from pathlib import Path

        return [Path(self.settings.data)] if self.settings.data else []

    def start(self, task, rng):
        return LettersGame(self.settings, task)


class LettersGame(Game):
    instructions = "Write letters."

    def __init__(self, settings, task):
        self.settings, self.task, self.max_turns = settings, f"Task {task['number']}", settings.turns

    async def step(self, action):
        return Observation("Go on.")

    async def score(self, episode):
        if self.settings.outage:
            raise ServiceError("the scorer is down")
        text = "".join(call.reply for call in episode.calls)
        share = sum("a" <= c <= "z" for c in text) / sum(call.reply_tokens for call in episode.calls)
        return Score(share, share > 0.1)
