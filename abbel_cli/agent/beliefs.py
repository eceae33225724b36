"""Getting a belief out of a model, for the episode loop and for `BeliefMemory` alike."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import count

from abbel_cli.agent.memory import Memory, assistant, user
from abbel_cli.agent.prompts import BELIEF_TAG, Grammar
from abbel_cli.agent.records import Call, Message
from abbel_cli.engines.base import Ruler
from abbel_cli.settings.schema import PlaySettings


@dataclass(frozen=True)
class Draft:
    belief: str
    call: Call
    first_try: bool


async def draft_belief(
    memory: Memory, ask: Callable[[list[Message]], Awaitable[Call]], ruler: Ruler, attempts: int | None
) -> Draft | None:
    """Ask until a reply holds a belief, showing the model its last slip. None once the attempts are spent."""
    messages = first_try = memory.belief_messages()
    for attempt in count() if attempts is None else range(attempts):
        call = await ask(messages)
        if belief := read_belief(call, memory.settings, ruler):
            return Draft(belief, call, attempt == 0)
        messages = [*first_try, assistant(call.reply), user(memory.text(memory.prompts.retry, reason=slip(call)))]
    return None


def read_belief(call: Call, settings: PlaySettings, ruler: Ruler) -> str | None:
    found = read_reply(call, settings, Grammar((BELIEF_TAG,)))
    return ruler.clip(found[1], settings.max_belief_tokens, call) if found else None


def read_reply(call: Call, settings: PlaySettings, grammar: Grammar) -> tuple[str, str] | None:
    """The reply's tag and text. The call records whether there were any."""
    found = settings.prompts.read(call, grammar)
    call.parsed = found is not None
    return found


def slip(call: Call) -> str:
    return "Your reply was too long and was cut off." if call.cut_off else "Your reply was not in the required format."
