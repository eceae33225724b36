"""Who answers an episode's calls: a model, or the environment's scripted teacher."""

import random
from dataclasses import dataclass, replace
from typing import Protocol

from abbel_cli.core.engine import Engine, Sampling, TokenCounter
from abbel_cli.core.prompts import BELIEF_TAG
from abbel_cli.core.records import Kind, Message, Reply
from abbel_cli.core.settings import PlaySettings
from abbel_cli.envs.base import Game, ProxyGame


class Player(Protocol):
    @property
    def counter(self) -> TokenCounter: ...

    async def reply(self, kind: Kind, messages: list[Message], seed: int, game: Game) -> Reply: ...


@dataclass
class ModelPlayer:
    engine: Engine
    settings: PlaySettings
    belief_writer: Engine | None = None
    """A second model that writes the beliefs. Its replies are not trained on."""

    @property
    def counter(self) -> TokenCounter:
        return self.engine.counter

    async def reply(self, kind: Kind, messages: list[Message], seed: int, game: Game) -> Reply:
        sampling = Sampling.of(self.settings, seed)
        if kind == "belief" and self.belief_writer:
            return (await self.belief_writer.generate(messages, sampling)).model_copy(update={"tokens": None})
        if kind == "action" and isinstance(game, ProxyGame):
            sampling = replace(sampling, stop=game.stop_texts)
        return await self.engine.generate(messages, sampling)


@dataclass
class TeacherPlayer:
    """Answers as the environment's teacher does, in the format that the prompts ask for."""

    settings: PlaySettings
    counter: TokenCounter

    async def reply(self, kind: Kind, messages: list[Message], seed: int, game: Game) -> Reply:
        prompts = self.settings.prompts
        if kind == "belief":
            text = prompts.write(BELIEF_TAG, game.teacher_belief())
        else:
            action = game.teacher_action(random.Random(seed))
            text = prompts.write(action.tag, action.text)
            if self.settings.memory.writes_inline:
                text = prompts.write(prompts.memory_tag, game.teacher_belief()) + text
        return Reply(reply=text, answer=text, prompt_tokens=0, reply_tokens=0)
