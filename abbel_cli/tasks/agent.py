"""Trains and evaluates an agent that has a loop of its own, and speaks OpenAI's chat protocol."""

import asyncio
import random
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from copy import deepcopy
from secrets import token_hex
from typing import TYPE_CHECKING, Any, SupportsFloat

from pydantic import Field

from abbel_cli.core.history import History
from abbel_cli.core.records import Episode, Reply, Task
from abbel_cli.engines.chat_server import ApiError, ChatRequest, ChatServer
from abbel_cli.envs.base import Environment, Game, Observation, ProxyGame, Score
from abbel_cli.util.concurrency import Overdue, call, within
from abbel_cli.util.errors import AbbelError, PromptTooLong, ServiceError
from abbel_cli.util.progress import Progress
from abbel_cli.util.tracebacks import BrokenRule

if TYPE_CHECKING:
    from abbel_cli.engines.clients import Clients

_MOST_REPEATS = 20
_SAMPLING = ("temperature", "top_p", "seed", "max_tokens", "max_completion_tokens", "tool_choice", "response_format")
_Outcome = asyncio.Future[Reply | Exception]


class AgentEnvironment(Environment):
    """A subclass defines `tasks` and `run`. Each request of its agent is a turn."""

    class Settings(Environment.Settings):
        max_turns: int = Field(20, ge=1, description="Requests that the agent may make in an episode.")
        agent_timeout: float = Field(300, gt=0, description="Seconds that the agent may take between requests.")
        unfinished_reward: float = Field(
            0, description="The reward when a limit of abbel's keeps `run` from returning."
        )

    settings: Settings
    defaults: Mapping[str, Any] = {"max_prompt_tokens": 8192}  # type: ignore[misc]
    _progress = Progress()
    _has_told = False

    @abstractmethod
    async def run(self, task: Task, base_url: str) -> float | Score:
        """Runs the agent on the task, against the model at `base_url`. A plain `def` gets a thread, and may block."""

    async def open(self, clients: "Clients") -> None:
        self._progress = clients.progress

    def start(self, task: Task, rng: random.Random) -> Game:
        return AgentGame(self, task)

    def note_ignored(self, asked: ChatRequest) -> None:
        """Says once that the agent's own sampling parameters do not apply."""
        names = [name for name in _SAMPLING if getattr(asked, name, None) not in (None, "auto")]
        if names and not self._has_told:
            self._has_told = True
            self._progress.note(f"The agent sets {', '.join(names)}; replies are sampled by abbel's settings instead.")


class AgentGame(ProxyGame):
    """Serves one run of the agent, at an address of its own. Requests are answered in the order that they came."""

    def __init__(self, env: AgentEnvironment, task: Task) -> None:
        self.env, self.row, self.max_turns = env, task, env.settings.max_turns
        self._stack = AsyncExitStack()
        self._queue: asyncio.Queue[tuple[History, tuple[str, ...], _Outcome] | None] = asyncio.Queue()
        """Ends with None, once the agent has."""
        self._outcomes: dict[object, _Outcome] = {}
        self._repeats: Counter[object] = Counter()
        self._is_over = False

    async def open(self) -> None:
        server = ChatServer(self._receive, self.env.name, path=f"/{token_hex(12)}/v1")
        url = await self._stack.enter_async_context(server.listening())
        self._agent = asyncio.create_task(call(self.env.run, deepcopy(self.row), url))
        self._agent.add_done_callback(self._on_exit)
        self._stack.callback(self._agent.cancel)
        if not await self._next_request():
            raise BrokenRule("no request", "`run` returned without a call to the model; point the agent at `base_url`.")
        self.instructions, self.task = self.history.instructions, self.history.task

    def _on_exit(self, agent: asyncio.Task[Any]) -> None:
        if not agent.cancelled():
            agent.exception()  # Marks it as seen, in case the episode has ended otherwise.
        self._queue.put_nowait(None)

    async def _receive(self, asked: ChatRequest, history: History) -> tuple[Reply, Mapping[str, Any]]:
        self.env.note_ignored(asked)
        key = history.keys[-1], asked.stop_texts
        self._repeats[key] += 1
        if self._is_over or self._repeats[key] > _MOST_REPEATS:
            raise _episode_over()
        if key not in self._outcomes:
            self._outcomes[key] = asyncio.get_running_loop().create_future()
            self._queue.put_nowait((history, asked.stop_texts, self._outcomes[key]))
        if isinstance(outcome := await asyncio.shield(self._outcomes[key]), Exception):
            raise outcome
        return outcome, {}

    async def _next_request(self) -> bool:
        """Waits for it. Returns False if the agent returns instead, and raises what the agent raises."""
        try:
            waiting = await within(self.env.settings.agent_timeout, self._queue.get())
        except Overdue:
            detail = f"the agent neither called the model nor returned within {self.env.settings.agent_timeout:g} s"
            raise BrokenRule("never ending", f"{detail}; fix it, or raise --agent-timeout.") from None
        if self._agent.cancelled():
            raise BrokenRule("never ending", "`run` was cancelled; have it return a reward.")
        if waiting is None or self._agent.done():
            self._agent.result()
            return False
        self.history, self.stop_texts, self._outcome = waiting
        return True

    async def answer(self, reply: Reply | None) -> Observation:
        self._outcome.set_result(reply or PromptTooLong())
        try:
            if not await self._next_request():
                return Observation("", done=True, valid=reply is not None)
        except (AbbelError, ServiceError, BrokenRule):
            raise
        except Exception:
            if reply is None:
                raise PromptTooLong from None
            raise
        last = self.history.turns[-1] if self.history.turns else None
        seen = "\n".join(filter(None, [*last.results, last.remark])) if last else self.history.task
        return Observation(seen, valid=reply is not None)

    def _refuse_the_rest(self) -> None:
        self._is_over = True
        for outcome in self._outcomes.values():
            if not outcome.done():
                outcome.set_result(_episode_over())

    async def score(self, episode: Episode) -> Score:
        """If a limit ended the episode, the agent's requests are refused, and it may still return a reward."""
        self._refuse_the_rest()
        with suppress(Overdue):
            await within(self.env.settings.agent_timeout, asyncio.wait([self._agent]))
        if not self._agent.done() or self._agent.cancelled() or self._agent.exception():
            return Score(self.env.settings.unfinished_reward)
        if isinstance(result := self._agent.result(), Score):
            return result
        if not isinstance(result, SupportsFloat):
            raise BrokenRule("wrong type", f"`run` returned {result!r:.80}; return a number or a Score.")
        return Score(float(result), success=float(result) >= 1)

    async def close(self) -> None:
        self._refuse_the_rest()
        await self._stack.aclose()


def _episode_over() -> ApiError:
    return ApiError(400, "The episode has reached its limit of turns.", "episode_over")
