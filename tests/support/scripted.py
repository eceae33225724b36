"""Engines that answer from a script, and a way to play one episode with them."""

import asyncio

from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import ModelPlayer
from abbel_cli.core.components import build_settings
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.records import Reply
from abbel_cli.core.settings import TrainSettings
from abbel_cli.tasks.lock import ComboLock


class CharacterCounter(TokenCounter):
    """One token per character."""

    def count(self, text, call):
        return len(text)

    def count_in_prompt(self, text, call):
        return len(text)

    def count_messages(self, messages, call):
        return len(seen(messages))

    def clip(self, text, limit, call):
        return text[:limit]


class ScriptedEngine:
    """`script` is a list of replies, or a function of the messages and the sampling. An exception in it is raised."""

    counter = CharacterCounter()

    def __init__(self, script):
        replies = iter(script) if isinstance(script, list) else None
        self.script = script if replies is None else lambda messages, sampling: next(replies)
        self.calls = []

    async def generate(self, messages, sampling):
        self.calls.append((messages, sampling))
        await asyncio.sleep(0)
        text = self.script(messages, sampling)
        if isinstance(text, Exception):
            raise text
        return Reply(reply=text, prompt_tokens=len(seen(messages)), reply_tokens=len(text))


class FixedLock(ComboLock):
    def draw(self, split, index, seed):
        return {"secret": "472"}


def seen(messages):
    return "\n".join(message["content"] for message in messages)


def act(text):
    return f"<action>{text}</action>"


def believe(text):
    return f"<belief>{text}</belief>"


def play(script, env=None, split="train", observer=None, **settings):
    """One episode; by default of the paper's lock, with the secret 472."""
    checked = build_settings(TrainSettings, **settings)
    engine = script if hasattr(script, "generate") else ScriptedEngine(script)
    env = env or FixedLock(FixedLock.Settings())
    return asyncio.run(EpisodeRunner(env, ModelPlayer(engine, checked), checked, split, 0, observer=observer).run())
