"""The base of every memory mode, and the writing of its beliefs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import count
from typing import Any, ClassVar, Self

from abbel_cli.core.engine import TokenCounter
from abbel_cli.core.messages import ToolCall, ToolSchema, with_fields
from abbel_cli.core.messages import assistant as assistant
from abbel_cli.core.messages import user as user
from abbel_cli.core.prompts import BELIEF_TAG, Grammar, Prompts, render
from abbel_cli.core.records import Action, Call, Kind, Message, Reply
from abbel_cli.core.schema import Settings as BaseSettings
from abbel_cli.core.settings import PlaySettings


@dataclass(frozen=True)
class TaskPrompt:
    """What every call may repeat. It stays outside the belief."""

    instructions: str
    task: str
    action_format: str
    tools: Sequence[ToolSchema] = ()
    """Those that the model is given in its own format."""
    native: bool = False
    """Whether it acts in its own format, so that prompts ask for no tags."""


@dataclass(frozen=True)
class Exchange:
    """An action and what came of it."""

    action: str | None
    """None after a passive observation."""
    observation: str
    tag: str | None = None
    """The kind of action, in a game that has several."""
    calls: tuple[ToolCall, ...] = ()
    results: tuple[str, ...] = ()
    """One for each native tool call. `observation` holds them all, and then the `remark`."""
    remark: str = ""

    @classmethod
    def of(cls, action: Action | None, text: str, results: Sequence[str] = (), tagged: bool = False) -> "Exchange":
        """Returns the exchange of a reply, which may have held no action. `text` follows the results of any calls."""
        if action and action.calls:
            seen = "\n".join([*results, text] if text else results)
            return cls(action.text, seen, None, action.calls, tuple(results), text)
        return cls(action.text, text, action.tag if tagged else None) if action else cls("(none)", text)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @property
    def tagged_action(self) -> str:
        return f"<{self.tag}>{self.action}</{self.tag}>" if self.tag else self.action or ""


class Memory(ABC):
    """One episode's context. The loop asks for an action's messages, records the turn, and writes any belief due."""

    class Settings(BaseSettings):
        """Each field becomes a flag and a recipe key, and is read from `self.settings`."""

    writes_beliefs: ClassVar[bool] = False
    """Whether beliefs are written in calls of their own, whenever `belief_due` says so."""
    writes_inline: ClassVar[bool] = False
    """Whether an action call writes its own memory, which `carried` then returns."""
    keeps_history: ClassVar[bool] = False
    """Whether whole replies stay in the context. Unless it `fits_budget`, it then has a larger default limit."""
    fits_budget: ClassVar[bool] = False
    """Whether it keeps its prompts within `settings.prompt_limit`, by `measure`."""

    @classmethod
    def check(cls, settings: Any) -> None:
        """Raises a ValueError that names any setting with which this mode cannot work."""
        if settings.belief_source == "history":
            raise ValueError("--belief-source history is an ablation of --mode abbel; drop one of the two")

    def __init__(self, task_prompt: TaskPrompt, settings: Any) -> None:
        self.task_prompt, self.settings = task_prompt, settings
        self.prompts: Prompts = settings.prompts.for_native_tools() if task_prompt.native else settings.prompts
        self.measure: Callable[[list[Message]], int] = lambda messages: TokenCounter().count_messages(messages, None)
        """Returns a prompt's tokens. The loop replaces this estimate with the model's own count."""
        self.next_hint = ""
        """The hint of the next action call, set before `belief_due` is asked."""
        self.belief: str | None = None
        self.recent: list[Exchange] = []
        """The actions and observations that the belief does not cover yet."""

    def fork(self) -> Self:
        """Returns a copy that can go on without changing this one."""
        shared = (self.task_prompt, self.settings, self.prompts, self.measure)
        return deepcopy(self, {id(one): one for one in shared})

    @abstractmethod
    def action_messages(self, hint: str) -> list[Message]: ...

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        """Takes in a turn. After a passive observation there is no reply."""
        self.recent.append(exchange)

    def contents(self, kind: Kind) -> list[str]:
        """Returns the beliefs, actions, observations and replies that the next call sees, without any wording."""
        return [self.belief or "", *(text for one in self.recent for text in (one.action or "", one.observation))]

    @property
    def belief_due(self) -> bool:
        return self.settings.writes_beliefs and len(self.recent) >= self.settings.belief_every

    def belief_messages(self) -> list[Message]:
        return self.belief_request(self.to_fold)

    def belief_request(self, exchanges: list[Exchange]) -> list[Message]:
        """Returns a fresh conversation that asks for a belief. It offers no tools."""
        belief = self.belief or self.text(self.prompts.no_belief)
        return self._opening(self.prompts.belief, belief=belief, recent=self.exchanges(exchanges))

    @property
    def to_fold(self) -> list[Exchange]:
        """The exchanges that the next belief takes in."""
        return self.recent

    def believe(self, reply: Reply, belief: str) -> None:
        self.belief, self.recent = belief, []

    def carried(self) -> str | None:
        """Returns memory that the last action call wrote for itself, in a mode without belief calls."""
        return None

    def exchanges(self, some: list[Exchange] | None = None) -> str:
        """Returns these exchanges as text; by default, the recent ones."""
        return "\n".join(map(self._exchange, self.recent if some is None else some))

    def _exchange(self, one: Exchange) -> str:
        template = self.prompts.passive if one.action is None else self.prompts.exchange
        return self.text(
            template, action=one.action or "", tagged_action=one.tagged_action, observation=one.observation
        )

    def text(self, template: str, **values: str) -> str:
        return render(template, **vars(self.task_prompt), memory_tag=self.prompts.memory_tag, **values)

    def action_prompt(self, hint: str) -> list[Message]:
        """Returns `action_messages` with the tools, however the mode built them."""
        return with_fields(self.action_messages(hint), tools=self.task_prompt.tools)

    def conversation(self, template: str, **values: str) -> list[Message]:
        return with_fields(self._opening(template, **values), tools=self.task_prompt.tools)

    def _opening(self, template: str, **values: str) -> list[Message]:
        system = self.text(self.prompts.system)
        return [*([{"role": "system", "content": system}] if system else []), user(self.text(template, **values))]


@dataclass(frozen=True)
class ParsedBelief:
    belief: str
    call: Call
    first_try: bool


async def draft_belief(
    memory: Memory, ask: Callable[[list[Message]], Awaitable[Call]], counter: TokenCounter, attempts: int | None
) -> ParsedBelief | None:
    """Asks until a reply holds a belief, showing the model its last slip. None once the attempts are spent."""
    messages = first_try = memory.belief_messages()
    for attempt in count() if attempts is None else range(attempts):
        call = await ask(messages)
        if belief := read_belief(call, memory, counter):
            return ParsedBelief(belief, call, attempt == 0)
        messages = [*first_try, assistant(call.reply), user(memory.text(memory.prompts.retry, reason=slip(call)))]
    return None


async def update_belief(memory: Memory, believe: Callable[[Memory], Awaitable[None]]) -> None:
    """Has `believe` write beliefs for as long as one is due, and each takes in more of the recent turns."""
    while memory.belief_due and (waiting := len(memory.recent)):
        await believe(memory)
        if len(memory.recent) >= waiting:
            return


def read_belief(call: Call, memory: Memory, counter: TokenCounter) -> str | None:
    grammar = Grammar((BELIEF_TAG,), plain=BELIEF_TAG if memory.task_prompt.native else None)
    found = read_reply(call, memory.settings, grammar)
    return counter.clip(found.text, memory.settings.max_belief_tokens, call) if found else None


def read_reply(call: Call, settings: PlaySettings, grammar: Grammar) -> Action | None:
    """Returns the reply's action or belief. The call records whether it had one."""
    found = settings.prompts.read(call, grammar)
    call.parsed = found is not None
    return found


def slip(call: Call) -> str:
    return "Your reply was too long and was cut off." if call.cut_off else "Your reply was not in the required format."
