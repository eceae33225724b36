"""Memory modes: which messages the next call sees, and when a belief is written."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from abbel_cli.agent.prompts import render
from abbel_cli.agent.records import Kind, Message, Reply
from abbel_cli.agent.tags import find_tag
from abbel_cli.settings.schema import PlaySettings


@dataclass(frozen=True)
class Brief:
    """What every call may repeat. It stays outside the belief."""

    instructions: str
    task: str
    action_format: str


@dataclass(frozen=True)
class Exchange:
    """An action and what came of it."""

    action: str
    observation: str
    tag: str | None = None
    """The kind of action, in a game that has several."""

    @property
    def tagged_action(self) -> str:
        return f"<{self.tag}>{self.action}</{self.tag}>" if self.tag else self.action


_EMPTY = "(empty)"  # Many servers and chat templates refuse a message without text.


def user(text: str) -> Message:
    return {"role": "user", "content": text if text.strip() else _EMPTY}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text if text.strip() else _EMPTY}


class Memory(ABC):
    """One episode's context. The loop asks for an action's messages, records the turn, and writes any belief due."""

    def __init__(self, brief: Brief, settings: PlaySettings) -> None:
        self.brief, self.settings, self.prompts = brief, settings, settings.prompts
        self.belief: str | None = None
        self.recent: list[Exchange] = []
        """The actions and observations that the belief does not cover yet."""

    @abstractmethod
    def action_messages(self, hint: str) -> list[Message]: ...

    def record(self, reply: Reply, exchange: Exchange) -> None:
        self.recent.append(exchange)

    def contents(self, kind: Kind) -> list[str]:
        """Returns the beliefs, actions, observations and replies that the next call sees, without any wording."""
        return [self.belief or "", *(text for one in self.recent for text in (one.action, one.observation))]

    @property
    def belief_due(self) -> bool:
        return self.settings.writes_beliefs and len(self.recent) >= self.settings.belief_every

    def belief_messages(self) -> list[Message]:
        belief = self.belief or self.text(self.prompts.no_belief)
        return self.conversation(self.prompts.belief, belief=belief, recent=self.exchanges())

    def believe(self, reply: Reply, belief: str) -> None:
        self.belief, self.recent = belief, []

    def carried(self) -> str | None:
        """Memory that the last action call wrote for itself, in a mode without belief calls."""
        return None

    def exchanges(self) -> str:
        return "\n".join(
            self.text(self.prompts.exchange, action=e.action, tagged_action=e.tagged_action, observation=e.observation)
            for e in self.recent
        )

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
        self.observations: list[str] = []
        self.unseen = ""
        """The last observation, until a message of the conversation holds it."""

    def action_messages(self, hint: str) -> list[Message]:
        if not self.history:
            self.asked = self.conversation(self.prompts.first_action, hint=hint)
            return self.asked
        return self.ask(self.prompts.chat_action, belief=self.belief_to_repeat(), hint=hint)

    def belief_to_repeat(self) -> str:
        return ""

    def record(self, reply: Reply, exchange: Exchange) -> None:
        super().record(reply, exchange)
        self.keep(reply)
        self.unseen = exchange.observation
        self.observations = [*self.observations, exchange.observation]

    def contents(self, kind: Kind) -> list[str]:
        replies = [message["content"] for message in self.history if message["role"] == "assistant"]
        return [*replies, *self.observations, self.belief_to_repeat()]

    def ask(self, template: str, **values: str) -> list[Message]:
        self.asked = [*self.history, user(self.text(template, observation=self.unseen, **values))]
        return self.asked

    def keep(self, reply: Reply) -> None:
        kept = reply.reply if self.settings.keep_reasoning else reply.answer.strip()
        self.history, self.unseen = [*self.asked, assistant(kept)], ""


class ChatWithBeliefs(Chat):
    """`full-beliefs`: beliefs are written inside the conversation, and stay there."""

    def belief_messages(self) -> list[Message]:
        return self.ask(
            self.prompts.chat_belief, belief_rules="" if self.belief else self.text(self.prompts.belief_rules)
        )

    def believe(self, reply: Reply, belief: str) -> None:
        super().believe(reply, belief)
        self.keep(reply)


class ChatBesideBeliefs(Chat):
    """`both`: beliefs are written as in `abbel`, without the history; actions see the history and the latest one."""

    def belief_to_repeat(self) -> str:
        return self.belief or ""

    def contents(self, kind: Kind) -> list[str]:
        return Memory.contents(self, kind) if kind == "belief" else super().contents(kind)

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
        follow_up = self.text(self.prompts.mem1_next, observation=self.recent[-1].observation, hint=hint)
        return [*self.conversation(self.prompts.mem1_first, hint=""), assistant(self.last_reply), user(follow_up)]

    def record(self, reply: Reply, exchange: Exchange) -> None:
        tag = self.prompts.memory_tag
        text = reply.reply if tag == "think" else reply.answer
        self.recent, self.last_reply = [exchange], text[max(text.find(f"<{tag}>"), 0) :]

    def contents(self, kind: Kind) -> list[str]:
        return [self.last_reply, *(one.observation for one in self.recent)]

    def carried(self) -> str | None:
        return find_tag(self.last_reply, self.prompts.memory_tag)


MODES: dict[str, type[Memory]] = {
    "abbel": Bottleneck,
    "full": Chat,
    "full-beliefs": ChatWithBeliefs,
    "both": ChatBesideBeliefs,
    "mem1": Mem1,
}
