"""The wording of every call, and how replies are read. A recipe replaces any of it under `prompts`."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from string import Formatter
from typing import Self

from pydantic import BaseModel, ConfigDict, model_validator

from abbel_cli.core.records import Action, Reply
from abbel_cli.core.replies import tagged_spans

BELIEF_TAG = "belief"
_EVERYWHERE = {"instructions", "task", "action_format", "memory_tag"}
_PLACEHOLDERS = {
    "first_action": {"hint"},
    "action": {"belief", "recent", "hint"},
    "belief": {"belief", "recent"},
    "exchange": {"action", "tagged_action", "observation"},
    "passive": {"observation"},
    "chat_first": {"observation", "hint"},
    "chat_action": {"observation", "belief", "hint"},
    "chat_belief": {"observation", "belief_rules"},
    "mem1_first": {"hint"},
    "mem1_next": {"observation", "hint"},
    "retry": {"reason"},
    "no_action": {"reason"},
}
_ACT_AGAIN = "Think briefly inside <think></think>, then act."
_ACT = _ACT_AGAIN + " {action_format}"
_BELIEVE = "Think briefly inside <think></think>, then write your updated belief inside <belief></belief>."
_BELIEF_RULES = (
    "Keep everything learned so far that matters for the task, as concisely as you can. "
    "State what you know; leave out plans and future actions."
)
_REMEMBER = (
    "Earlier turns will be hidden from you. First write a cumulative summary of all that you have learned, and "
    "your reasoning, inside <{memory_tag}></{memory_tag}>. Then act. {action_format}"
)
_NOTES = "Your notes on the work so far:\n{belief}"
_WRITE_NOTES = "Write your notes anew, and nothing else. Keep every fact and result that the task needs, in few words."
_NATIVE = {
    "first_action": "{task}\n\n{hint}",
    "action": "{task}\n\n" + _NOTES + "\n\n{recent}\n\n{hint}",
    "belief": "{task}\n\n" + _NOTES + "\n\n{recent}\n\n" + _WRITE_NOTES,
    "chat_first": "{task}\n\n{observation}\n\n{hint}",
    "chat_action": "{observation}\n\n" + _NOTES + "\n\n{hint}",
    "chat_belief": "{observation}\n\n" + _WRITE_NOTES,
    "mem1_next": "{observation}\n\n{hint}",
    "retry": "{reason} Write your notes again, briefly, and call no tool.",
}
"""These ask for no format, since the chat template does. With the whole history, the prompt is the agent's own."""


@dataclass(frozen=True)
class Grammar:
    """The tags that a reply's answer is read by."""

    tags: tuple[str, ...]
    """Of several in one reply, the earliest here wins."""
    calls: Collection[str] = ()
    """Those that are tool calls. They may be empty, and the first that is written wins."""
    plain: str | None = None
    """The tag that a finished reply without any stands for."""


class Prompts(BaseModel):
    """Python format strings. A paragraph whose placeholders are all empty is left out."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    system: str = "{instructions}"
    first_action: str = "{task}\n\n{hint}\n\n" + _ACT
    action: str = "{task}\n\nYour current belief:\n<belief>{belief}</belief>\n\n{recent}\n\n{hint}\n\n" + _ACT
    belief: str = (
        "{task}\n\nYour previous belief:\n<belief>{belief}</belief>\n\n{recent}\n\n" + f"{_BELIEVE} {_BELIEF_RULES}"
    )
    exchange: str = "Your action: {tagged_action}\nWhat you observed:\n{observation}"
    passive: str = "What you observed:\n{observation}"
    masked: str = "(An earlier observation, now hidden.)"
    no_belief: str = "Nothing is known yet."
    chat_first: str = "{task}\n\n{observation}\n\n{hint}\n\n" + _ACT
    chat_action: str = "{observation}\n\nYour current belief:\n<belief>{belief}</belief>\n\n{hint}\n\n" + _ACT_AGAIN
    chat_belief: str = "{observation}\n\n" + _BELIEVE + "\n\n{belief_rules}"
    belief_rules: str = _BELIEF_RULES
    """Fills its placeholder once in a conversation, so that the history gathers no copies."""
    mem1_first: str = "{task}\n\n{hint}\n\n" + _REMEMBER
    mem1_next: str = "<information>{observation}</information>\n\n{hint}"
    retry: str = "{reason} Write your belief again, inside <belief></belief>."
    no_action: str = "{reason}"
    memory_tag: str = "memory"
    """Not `think`, which some chat templates delete from earlier replies."""
    tags: bool = True
    """False makes the whole reply the action or belief, which saves small models a third of their tokens."""

    @model_validator(mode="after")
    def _known_placeholders(self) -> Self:
        for name, template in self:
            allowed = _EVERYWHERE | _PLACEHOLDERS.get(name, set())
            if isinstance(template, str) and (unknown := _placeholders(template) - allowed):
                choices = ", ".join(f"{{{field}}}" for field in sorted(allowed))
                raise ValueError(f"{name} uses {{{min(unknown)}}}; it may use {choices}, and {{{{ for a brace")
        return self

    def read(self, reply: Reply, grammar: Grammar) -> Action | None:
        """Returns a reply's action or belief, or None if it has none."""
        if reply.malformed_call or reply.tool_calls:
            return action_of(reply) if reply.tool_calls and grammar.calls and not reply.cut_off else None
        spans = list(tagged_spans(reply.answer, grammar.tags)) if self.tags else []
        if found := [Action(tag, text) for tag, text in spans if text or tag in grammar.calls]:
            return min(found, key=lambda one: -1 if one.tag in grammar.calls else grammar.tags.index(one.tag))
        plain, text = grammar.plain or (None if self.tags else grammar.tags[0]), reply.answer
        if grammar.plain:
            text = re.sub("(?is)<{0}>.*?</{0}>".format(re.escape(self.memory_tag)), "", text)
        return Action(plain, text.strip()) if plain and text.strip() and not (spans or reply.cut_off) else None

    def for_native_tools(self) -> "Prompts":
        """Returns the prompts for a model that acts in its own format. Those that a recipe has changed stay."""
        defaults = Prompts()
        return self.model_copy(update={k: v for k, v in _NATIVE.items() if getattr(self, k) == getattr(defaults, k)})

    def typed(self, line: str, grammar: Grammar) -> Reply:
        """Returns a person's line as a reply. Without tags, it is an action of the first kind."""
        reply = Reply(reply=line, prompt_tokens=0, reply_tokens=0)
        if self.read(reply, grammar):
            return reply
        return Reply(reply=self.write(grammar.tags[0], line), prompt_tokens=0, reply_tokens=0)

    def write(self, tag: str, text: str) -> str:
        """Returns the shortest reply that `read` takes for this answer."""
        return f"<{tag}>{text}</{tag}>" if self.tags else text


def action_of(reply: Reply) -> Action:
    """Returns a whole reply as an action: its text, and its native tool calls."""
    calls = reply.tool_calls
    text = "\n".join(filter(None, [reply.answer.strip(), *map(str, calls)]))
    return Action(calls[0].name if calls else "reply", text, calls)


def render(template: str, **values: str) -> str:
    kept = (text for text, fields in _paragraphs(template) if not fields or any(values[field] for field in fields))
    return "\n\n".join(kept).format_map(values)


@lru_cache(maxsize=256)
def _paragraphs(template: str) -> list[tuple[str, set[str]]]:
    return [(paragraph, _placeholders(paragraph)) for paragraph in template.split("\n\n")]


def _placeholders(template: str) -> set[str]:
    return {field for _, field, _, _ in Formatter().parse(template) if field is not None}
