"""Memory modes: which messages the next call sees, and when a belief is written."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from abbel_cli.agent.prompts import render
from abbel_cli.agent.records import Message
from abbel_cli.agent.tags import find_tag, without_reasoning
from abbel_cli.settings.schema import PlaySettings


@dataclass(frozen=True)
class Brief:
    """What every call may repeat. It stays outside the belief."""

    instructions: str
    task: str
    action_format: str


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


class Memory(ABC):
    """One episode's context. The loop asks for an action's messages, records the turn, and writes any belief due."""

    def __init__(self, brief: Brief, settings: PlaySettings) -> None:
        self.brief, self.settings, self.prompts = brief, settings, settings.prompts
        self.belief: str | None = None
        self.recent: list[tuple[str, str]] = []
        """The actions and observations that the belief does not cover yet."""

    @abstractmethod
    def action_messages(self, hint: str) -> list[Message]: ...

    def record(self, reply: str, action: str, observation: str) -> None:
        self.recent.append((action, observation))

    @property
    def belief_due(self) -> bool:
        return self.settings.writes_beliefs and len(self.recent) >= self.settings.belief_every

    def belief_messages(self) -> list[Message]:
        belief = self.belief or self.text(self.prompts.no_belief)
        return self.conversation(self.prompts.belief, belief=belief, recent=self.exchanges())

    def believe(self, reply: str, belief: str) -> None:
        self.belief, self.recent = belief, []

    def carried(self) -> str | None:
        """Memory that the last action call wrote for itself, in a mode without belief calls."""
        return None

    def exchanges(self) -> str:
        return "\n".join(self.text(self.prompts.exchange, action=a, observation=o) for a, o in self.recent)

    def text(self, template: str, **values: str) -> str:
        return render(template, **vars(self.brief), memory_tag=self.prompts.memory_tag, **values)

    def conversation(self, template: str, **values: str) -> list[Message]:
        system = self.text(self.prompts.system)
        return [*([{"role": "system", "content": system}] if system else []), user(self.text(template, **values))]


class Bottleneck(Memory):
    """`abbel`: every call is a fresh conversation, and only the belief crosses from one turn to the next."""

    def action_messages(self, hint: str) -> list[Message]:
        if self.belief is None and not self.recent:
            return self.conversation(self.prompts.first_action, hint=hint)
        if self.settings.belief_source == "history":
            return self.conversation(self.prompts.action, belief=self.exchanges(), recent="", hint=hint)
        belief = self.belief or self.text(self.prompts.no_belief)
        return self.conversation(self.prompts.action, belief=belief, recent=self.exchanges(), hint=hint)


class Chat(Memory):
    """`full`: one growing conversation."""

    def __init__(self, brief: Brief, settings: PlaySettings) -> None:
        super().__init__(brief, settings)
        self.history: list[Message] = []
        self.asked: list[Message] = []
        self.unseen = ""
        """The last observation, until a message of the conversation holds it."""

    def action_messages(self, hint: str) -> list[Message]:
        if not self.history:
            self.asked = self.conversation(self.prompts.first_action, hint=hint)
            return self.asked
        return self.ask(self.prompts.chat_action, belief=self.belief_to_repeat(), hint=hint)

    def belief_to_repeat(self) -> str:
        return ""

    def record(self, reply: str, action: str, observation: str) -> None:
        super().record(reply, action, observation)
        self.keep(reply)
        self.unseen = observation

    def ask(self, template: str, **values: str) -> list[Message]:
        self.asked = [*self.history, user(self.text(template, observation=self.unseen, **values))]
        return self.asked

    def keep(self, reply: str) -> None:
        kept = reply if self.settings.keep_reasoning else without_reasoning(reply).strip()
        self.history, self.unseen = [*self.asked, assistant(kept)], ""


class ChatWithBeliefs(Chat):
    """`full-beliefs`: beliefs are written inside the conversation, and stay there."""

    def belief_messages(self) -> list[Message]:
        return self.ask(self.prompts.chat_belief)

    def believe(self, reply: str, belief: str) -> None:
        super().believe(reply, belief)
        self.keep(reply)


class ChatBesideBeliefs(Chat):
    """`both`: beliefs are written as in `abbel`, without the history; actions see the history and the latest one."""

    def belief_to_repeat(self) -> str:
        return self.belief or ""

    def action_messages(self, hint: str) -> list[Message]:
        messages = super().action_messages(hint)
        if self.history:
            self.ask(self.prompts.chat_action, belief="", hint=hint)  # The history keeps no old belief.
        return messages


class Mem1(Memory):
    """`mem1`: one call writes memory and action together, and sees only its last reply and what came of it."""

    last_reply = ""

    def action_messages(self, hint: str) -> list[Message]:
        if not self.recent:
            return self.conversation(self.prompts.mem1_first, hint=hint)
        follow_up = self.text(self.prompts.mem1_next, observation=self.recent[-1][1], hint=hint)
        return [*self.conversation(self.prompts.mem1_first, hint=""), assistant(self.last_reply), user(follow_up)]

    def record(self, reply: str, action: str, observation: str) -> None:
        self.recent = [(action, observation)]
        self.last_reply = reply[max(reply.find(f"<{self.prompts.memory_tag}>"), 0) :]

    def carried(self) -> str | None:
        return find_tag(self.last_reply, self.prompts.memory_tag)


MODES: dict[str, type[Memory]] = {
    "abbel": Bottleneck,
    "full": Chat,
    "full-beliefs": ChatWithBeliefs,
    "both": ChatBesideBeliefs,
    "mem1": Mem1,
}
