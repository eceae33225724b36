"""The memories of outside agents' histories. Serving and training both apply a mode through this."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from cachetools import LRUCache

from abbel_cli.agent.memory import Memory, update_belief
from abbel_cli.agent.spec import AgentSpec
from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.history import History
from abbel_cli.core.records import Message
from abbel_cli.core.settings import PlaySettings

_BYTES_PER_CHARACTER, _BYTES_PER_TEXT, _BYTES_PER_MEMORY = 3, 500, 4000


class MemoryCache:
    """Keeps each memory under a hash of the history that it covers, and drops the least recently used."""

    def __init__(self, spec: AgentSpec, settings: PlaySettings, counter: TokenCounter, megabytes: float = 256) -> None:
        self.spec, self.settings, self.counter = spec, settings, counter
        self.memories = LRUCache[bytes, tuple[Memory, int]](megabytes * 2**20, getsizeof=lambda entry: entry[1])

    async def follow(
        self, history: History, believe: Callable[[Memory], Awaitable[None]], measure: Callable[[list[Message]], int]
    ) -> Memory:
        """Returns the memory after the whole history: the longest known start of it, given the further turns."""
        known = next((n for n in reversed(range(len(history.keys))) if history.keys[n] in self.memories), None)
        if known is None:
            memory = self.settings.memory(self.spec.task_prompt(history), self.settings)
            memory.measure, known = measure, 0
        elif known == len(history.turns):
            return self.memories[history.keys[known]][0]
        else:
            memory = self.memories[history.keys[known]][0].fork()
        for turn, key in zip(history.turns[known:], history.keys[known + 1 :]):
            memory.action_messages("")  # A mode may trim itself here.
            self.spec.record(memory, turn, self.counter)
            belief = memory.belief
            await update_belief(memory, believe)
            if key is not history.keys[-1]:
                if memory.belief is not belief:  # If the request is dropped now, its beliefs need no writing again.
                    self._keep(key, memory.fork(), history)
                await asyncio.sleep(0)
        self._keep(history.keys[-1], memory, history)
        return memory

    def _keep(self, key: bytes, memory: Memory, history: History) -> None:
        texts = memory.contents("action")
        size = _BYTES_PER_CHARACTER * (history.opening_characters + sum(map(len, texts)))
        with suppress(ValueError):  # It is larger than the whole cache.
            self.memories[key] = memory, size + _BYTES_PER_TEXT * len(texts) + _BYTES_PER_MEMORY
