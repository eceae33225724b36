"""Belief memory for an agent that has a loop of its own."""

from copy import copy
from typing import Any

from abbel_cli.agent.memory import Exchange, Memory, TaskPrompt, draft_belief
from abbel_cli.core.components import build_settings
from abbel_cli.core.engine import Sampling
from abbel_cli.core.records import Call, Message, Reply
from abbel_cli.core.settings import PlaySettings
from abbel_cli.engines.http import HttpEngine
from abbel_cli.util.concurrency import run_blocking
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.secrets import mask

_SETTINGS = {
    *("mode", "prompts", "seed", "temperature", "max_reply_tokens"),
    *("belief_every", "max_belief_tokens", "keep_reasoning", "max_prompt_tokens"),
}


class BeliefMemory:
    """One task's memory. Ask it for `messages`, make your own call, and tell it what you did and saw.

    It writes beliefs through the OpenAI-compatible server at `base_url`, with the prompts and retries of training.
    """

    def __init__(
        self,
        base_url: str,
        model: str,
        *,
        task: str,
        instructions: str = "",
        action_format: str = "",
        api_key_env: str | None = None,
        attempts: int = 3,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() & PlaySettings.model_fields.keys() - _SETTINGS:
            raise UserError(f"BeliefMemory has no setting {min(unknown)!r}; use {', '.join(sorted(_SETTINGS))}.")
        self.settings, self.attempts = build_settings(PlaySettings, **settings), attempts
        self.calls: list[Call] = []
        """The belief calls so far, with their token counts."""
        self._engine = HttpEngine(base_url, model, api_key_env)
        self._memory = self.settings.memory(
            TaskPrompt(mask(instructions), mask(task), mask(action_format)), self.settings
        )
        self._hint, self._turn = "", 0

    @property
    def belief(self) -> str | None:
        return self._memory.belief or self._memory.carried()

    def messages(self, hint: str = "") -> list[Message]:
        """Returns the messages of the agent's next call. `hint` is for that call only, such as the turns left."""
        self._hint = hint = mask(hint)
        return [dict(message) for message in self._memory.action_messages(hint)]

    def observe(self, action: str, observation: str, reply: str | None = None) -> list[Message]:
        """Records a turn, updates the belief, and returns the next call's messages. See `aobserve`."""
        return run_blocking(self.aobserve(action, observation, reply))

    async def aobserve(self, action: str, observation: str, reply: str | None = None) -> list[Message]:
        """Does what `observe` does, without blocking. `reply` is the agent's whole reply, for the modes that keep it.

        If no attempt yields a belief, the turn stays in the messages word for word until one does. If this raises,
        nothing was recorded, and it may be called again.
        """
        memory = copy(self._memory)
        memory.recent = list(memory.recent)
        memory.action_messages(self._hint)
        whole = Reply(reply=mask(action if reply is None else reply), prompt_tokens=0, reply_tokens=0)
        memory.record(whole, Exchange(mask(action), mask(observation)))
        memory.next_hint = self._hint
        if memory.belief_due:
            await self._believe(memory)
        self._memory, self._turn = memory, self._turn + 1
        return self.messages()

    async def _believe(self, memory: Memory) -> None:
        async with self._engine:
            draft = await draft_belief(memory, self._ask, self._engine.counter, self.attempts)
        if draft:
            memory.believe(draft.call, draft.belief)

    async def _ask(self, messages: list[Message]) -> Call:
        settings = self.settings
        sampling = Sampling(
            derive_seed(settings.seed, len(self.calls)), settings.temperature, settings.max_reply_tokens
        )
        reply = await self._engine.generate(messages, sampling)
        self.calls.append(Call(**vars(reply), kind="belief", turn=self._turn, messages=messages))
        return self.calls[-1]
