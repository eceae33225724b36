"""The built-in memory modes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from abbel_cli.agent.memory import Exchange, Memory
from abbel_cli.core.messages import turn_messages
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


@dataclass(frozen=True)
class Block:
    """A reply and the user's message that follows it. The first block of a conversation has no reply."""

    reply: str | None
    observations: tuple[str, ...] = ()
    """The reply's own, then any that followed passively."""
    template: str = ""
    values: Mapping[str, str] = field(default_factory=dict)
    messages: Sequence[Message] = ()
    """As it was last rendered."""
    tool_use: Exchange | None = None
    """The reply's exchange, if it made native tool calls."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class FullHistory(Memory):
    """`full`: one growing conversation."""

    keeps_history = True
    blocks: Sequence[Block] = (Block(None),)
    """Replaced and never changed, so that a shallow copy of the memory stays as it was."""

    def action_messages(self, hint: str) -> list[Message]:
        return self.ask(self.prompts.chat_action, belief=self.belief_to_repeat(), hint=hint)

    def belief_to_repeat(self) -> str:
        return ""

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        super().record(reply, exchange)
        if reply:
            self.keep(reply, exchange if exchange.calls else None)
        *earlier, last = self.blocks
        self.blocks = [*earlier, replace(last, observations=(*last.observations, exchange.observation))]

    def keep(self, reply: Reply, tool_use: Exchange | None = None) -> None:
        text = reply.reply if self.settings.keep_reasoning else reply.answer.strip()
        self.blocks = [*self.blocks, Block(text, tool_use=tool_use)]

    def contents(self, kind: Kind) -> list[str]:
        texts = (text for block in self.blocks for text in (block.reply or "", *block.observations))
        return [*texts, self.belief_to_repeat()]

    def ask(self, template: str, **values: str) -> list[Message]:
        """Ends the conversation with this request, and returns it."""
        self.blocks = [*self.blocks[:-1], self.rendered(self.blocks[-1], template=template, values=values)]
        return messages_of(self.blocks)

    def rendered(self, block: Block, **changes: Any) -> Block:
        block = replace(block, **changes)
        seen = "\n".join(block.observations)
        if block.reply is None:
            return replace(block, messages=self.opening(seen, block))
        calls, results = (block.tool_use.calls, block.tool_use.results) if block.tool_use else ((), ())
        if block.tool_use:  # Other text than its own is a placeholder, which stands for each result.
            is_shown = seen == block.tool_use.observation
            results, seen = (results, block.tool_use.remark) if is_shown else ((seen,) * len(calls), "")
        asked = self.text(block.template, observation=seen, **block.values)
        return replace(block, messages=turn_messages(block.reply, calls, results, asked))

    def opening(self, seen: str, block: Block) -> list[Message]:
        """Returns the first messages, with any observations that came before the first reply."""
        if "hint" not in block.values:  # It asks for a belief.
            return self.conversation("{task}\n\n{action_format}\n\n" + block.template, observation=seen, **block.values)
        if belief := block.values["belief"]:
            return self.conversation(self.prompts.action, belief=belief, recent=seen, hint=block.values["hint"])
        template = self.prompts.chat_first if seen else self.prompts.first_action
        return self.conversation(template, observation=seen, hint=block.values["hint"])


def messages_of(blocks: Sequence[Block]) -> list[Message]:
    return [message for block in blocks for message in block.messages]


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
        last = self.recent[-1]
        asked = self.text(
            self.prompts.mem1_next, observation=last.remark if last.calls else last.observation, hint=hint
        )
        turn = turn_messages(self.last_reply, last.calls, last.results, asked)
        return [*self.conversation(self.prompts.mem1_first, hint=""), *turn]

    def record(self, reply: Reply | None, exchange: Exchange) -> None:
        tag = self.prompts.memory_tag
        text = "" if reply is None else reply.reply if tag == "think" else reply.answer
        self.recent, self.last_reply = [exchange], text[max(text.find(f"<{tag}>"), 0) :]

    def contents(self, kind: Kind) -> list[str]:
        return [self.last_reply, *(one.observation for one in self.recent)]

    def carried(self) -> str | None:
        return find_tag(self.last_reply, self.prompts.memory_tag)
