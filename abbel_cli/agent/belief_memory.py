"""Belief memory for an agent that has a loop of its own."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from abbel_cli.agent.belief_writer import ATTEMPTS, BeliefWriter
from abbel_cli.agent.memory import Exchange, Memory, TaskPrompt, update_belief
from abbel_cli.agent.spec import MEMORY_SETTINGS, AgentSpec, counter_for
from abbel_cli.core.components import build_settings
from abbel_cli.core.engine import Sampling, TokenCounter
from abbel_cli.core.history import PastTurn
from abbel_cli.core.messages import ToolSchema, split_fields
from abbel_cli.core.records import NO_CALL, Call, Message
from abbel_cli.core.settings import PlaySettings
from abbel_cli.engines.http import HttpEngine
from abbel_cli.util.concurrency import run_blocking
from abbel_cli.util.errors import UserError
from abbel_cli.util.hashing import derive_seed
from abbel_cli.util.secrets import mask

_SETTINGS = {"seed", *MEMORY_SETTINGS} - {"belief_model", "reasoning_budget"}


class _Step(BaseModel):
    """One observed turn, with all that is needed to take it in again without a model."""

    turn: PastTurn
    action: str | None
    """The caller's own reading of the reply, if it gave one."""
    hints: tuple[str, str]
    """Those of the call that it answers, and of the next."""
    beliefs: list[tuple[str, str] | None] = []


class _Saved(BaseModel):
    made_with: int
    steps: list[_Step]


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
        tools: Sequence[ToolSchema] = (),
        api_key_env: str | None = None,
        attempts: int = ATTEMPTS,
        **settings: Any,
    ) -> None:
        if unknown := settings.keys() & PlaySettings.model_fields.keys() - _SETTINGS:
            raise UserError(f"BeliefMemory has no setting {min(unknown)!r}; use {', '.join(sorted(_SETTINGS))}.")
        self.settings, self.attempts, self.tools = build_settings(PlaySettings, **settings), attempts, list(tools)
        self.calls: list[Call] = []
        """The belief calls so far, with their token counts."""
        self._engine, self._spec = HttpEngine(base_url, model, api_key_env), AgentSpec()
        self._counter: TokenCounter = self._engine.counter
        self._start(TaskPrompt(mask(instructions), mask(task), mask(action_format), self.tools, bool(tools)))

    @classmethod
    def from_run(
        cls, run: str | PathLike[str], base_url: str, model: str, *, task: str, trust_code: bool = False, **given: Any
    ) -> Self:
        """Returns a memory with the mode, prompts, instructions and tools of a run, a checkpoint or an export."""
        spec = AgentSpec.read(place := Path(run).expanduser())
        values = spec.values(place, given, trust_code)
        values = {
            name: value for name, value in values.items() if name in given or name not in MEMORY_SETTINGS - _SETTINGS
        }
        trained = {"instructions": spec.instructions, "action_format": spec.action_format, "tools": spec.tools}
        memory = cls(base_url, model, task=task, **{**trained, **values})
        memory._spec, memory._counter = spec, counter_for(place, memory.settings) or memory._counter
        prompt = memory._memory.task_prompt
        memory._start(TaskPrompt(**{**vars(prompt), "native": prompt.native or spec.native}))
        return memory

    def _start(self, prompt: TaskPrompt) -> None:
        self._memory: Memory = self.settings.memory(prompt, self.settings)
        self._memory.measure = self._measure
        self._hint, self._steps = "", list[_Step]()

    def _measure(self, messages: list[Message]) -> int:
        return self._counter.count_messages(self.settings.with_template_arguments(messages), None)

    @property
    def belief(self) -> str | None:
        return self._memory.belief or self._memory.carried()

    def messages(self, hint: str = "") -> list[Message]:
        """Returns the messages of the agent's next call. `hint` is for that call only, such as the turns left."""
        self._hint = hint = mask(hint)
        return [dict(message) for message in split_fields(self._memory.action_messages(hint))[0]]

    def observe(
        self, action: str | Message, observation: str | Sequence[str], reply: str | None = None, hint: str = ""
    ) -> list[Message]:
        """Records a turn, updates the belief, and returns the next call's messages. See `aobserve`."""
        return run_blocking(self.aobserve(action, observation, reply, hint))

    async def aobserve(
        self, action: str | Message, observation: str | Sequence[str], reply: str | None = None, hint: str = ""
    ) -> list[Message]:
        """Does what `observe` does, without blocking. `reply` is the agent's whole reply, for the modes that keep it.

        `action` may instead be the assistant's whole message; if that calls tools, `observation` lists their results.
        If no attempt yields a belief, the turn stays in the messages word for word until one does. If this raises,
        nothing was recorded, and it may be called again.
        """
        turn = _read_turn(action, observation, reply)
        step = _Step(turn=turn, action=action if isinstance(action, str) else None, hints=(self._hint, mask(hint)))
        memory, settings = self._memory.fork(), self.settings
        self._take_in(memory, step)
        sampling = Sampling(0, settings.temperature, settings.max_reply_tokens)
        writer = BeliefWriter(
            self._engine, self._counter, settings, sampling, self.attempts, len(self._steps), self.calls
        )
        if memory.belief_due:
            async with self._engine:
                await update_belief(memory, writer)
        self._memory, step.beliefs = memory, writer.written
        self._steps.append(step)
        return self.messages(hint)

    def _take_in(self, memory: Memory, step: _Step) -> None:
        memory.action_messages(step.hints[0])
        reply = step.turn._replace(text=mask(step.turn.text)).reply
        if step.action is None or (len(self._spec.action_tags) > 1 and step.action != step.turn.text):
            self._spec.record(memory, step.turn, self._counter)
        else:
            seen = self._counter.clip(mask(step.turn.remark), self.settings.max_observation_tokens, NO_CALL)
            memory.record(reply, Exchange(mask(step.action), seen))
        memory.next_hint = step.hints[1]

    def save(self) -> str:
        """Returns the turns and beliefs so far as JSON, for `restore`."""
        return mask(_Saved(made_with=self._identity(), steps=self._steps).model_dump_json())

    def restore(self, saved: str) -> None:
        """Returns to a saved state, without any call. It must have been saved with this task and mode."""
        try:
            state = _Saved.model_validate_json(saved)
        except ValidationError:
            raise UserError("That is no saved memory; pass the text that `save` returned.") from None
        if state.made_with != self._identity():
            raise UserError("That memory was saved with another task, mode or prompts; restore it with the same ones.")
        self._start(self._memory.task_prompt)
        for step in state.steps:
            self._take_in(self._memory, step)
            for written in step.beliefs or [None]:
                if self._memory.belief_due and written:
                    self._memory.belief_messages()
                    self._memory.believe(PastTurn(written[0]).reply, written[1])
            self._hint = step.hints[1]
        self._steps = state.steps

    def _identity(self) -> int:
        prompt = self._memory.task_prompt
        return derive_seed(prompt.task, prompt.instructions, self.settings.mode_name, self._memory.prompts.belief)


def _read_turn(action: str | Message, observation: str | Sequence[str], reply: str | None) -> PastTurn:
    message: Mapping[str, Any] = {"content": action if reply is None else reply} if isinstance(action, str) else action
    seen, calls = [observation] if isinstance(observation, str) else observation, message.get("tool_calls") or []
    if len(seen) != max(len(calls), 1):
        raise UserError(f"The reply made {len(calls)} tool calls, and has {len(seen)} results; give one for each.")
    results = [{"role": "tool", "tool_call_id": call["id"], "content": text} for call, text in zip(calls, seen)]
    return PastTurn.read(dict(message), results or [{"role": "user", "content": seen[0]}])
