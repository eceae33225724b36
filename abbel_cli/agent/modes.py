"""The built-in memory modes."""

from abbel_cli.agent.memory import Exchange, Memory, TaskPrompt, assistant, user
from abbel_cli.core.records import Kind, Message, Reply
from abbel_cli.core.replies import find_tag
from abbel_cli.core.settings import PlaySettings


class BeliefOnly(Memory):
    """`abbel`: every call is a fresh conversation, and only the belief crosses from one turn to the next."""

    writes_beliefs = True

    @classmethod
    def check(cls, settings: PlaySettings) -> None:
        """Accepts every source of beliefs."""

    def action_messages(self, hint: str) -> list[Message]:
        if self.belief is None and not self.recent:
            return self.conversation(self.prompts.first_action, hint=hint)
        if self.settings.belief_source == "history":
            return self.conversation(self.prompts.action, belief=self.exchanges(), recent="", hint=hint)
        belief = self.belief or self.text(self.prompts.no_belief)
        return self.conversation(self.prompts.action, belief=belief, recent=self.exchanges(), hint=hint)


class FullHistory(Memory):
    """`full`: one growing conversation."""

    keeps_history = True

    def __init__(self, task_prompt: TaskPrompt, settings: PlaySettings) -> None:
        super().__init__(task_prompt, settings)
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


class HistoryWithBeliefs(FullHistory):
    """`full-beliefs`: beliefs are written inside the conversation, and stay there."""

    writes_beliefs = True

    def belief_messages(self) -> list[Message]:
        return self.ask(
            self.prompts.chat_belief, belief_rules="" if self.belief else self.text(self.prompts.belief_rules)
        )

    def believe(self, reply: Reply, belief: str) -> None:
        super().believe(reply, belief)
        self.keep(reply)


class HistoryBesideBeliefs(FullHistory):
    """`both`: beliefs are written as in `abbel`, without the history; actions see the history and the latest one."""

    writes_beliefs = True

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

    writes_inline = True
    last_reply = ""

    @classmethod
    def check(cls, settings: PlaySettings) -> None:
        super().check(settings)
        if not settings.prompts.tags:
            raise ValueError("--mode mem1 tells memory from action by their tags; set prompts.tags to true")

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
