"""Writes episodes as lines of JSON, and reads them back. A line's size is linear in the episode's turns."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import to_json

from abbel_cli.core.records import Call, Episode, Message, PromptDelta
from abbel_cli.core.replies import split_reply
from abbel_cli.util.errors import UserError
from abbel_cli.util.files import complete_lines
from abbel_cli.util.secrets import mask
from abbel_cli.util.sequences import common_prefix

_LONG_MESSAGE, _MANY_CALLS = 4096, 64
_WITHOUT_PROMPTS: Any = {"calls": {"__all__": {"messages"}}, "pairs": {"__all__": {"second": {"messages"}}}}


def episode_line(episode: Episode) -> str:
    """Returns the episode as one line, with secrets masked."""
    record = episode.model_dump(mode="json", exclude=_WITHOUT_PROMPTS)
    latest: dict[str, int] = {}
    for number, (call, stored) in enumerate(zip(episode.calls, record["calls"])):
        _store_call(call, stored, episode, latest.get(call.kind))
        latest[call.kind] = number
    for pair, stored in zip(episode.pairs, record["pairs"]):
        _store_call(pair.second, stored["second"], episode, pair.first)
    return mask(to_json(record).decode()) + "\n"


def _store_call(call: Call, stored: dict[str, Any], episode: Episode, earlier: int | None) -> None:
    delta = None if earlier is None else _delta(call.messages, episode.calls[earlier].messages, earlier)
    is_worthwhile = delta and (delta.messages > 2 or delta.characters or len(episode.calls) > _MANY_CALLS)
    stored |= {"prompt_delta": delta} if is_worthwhile else {"messages": call.messages}
    if call.answer == split_reply(call.reply).answer:
        del stored["answer"]


def _delta(messages: list[Message], earlier: list[Message], call: int) -> PromptDelta:
    shared, characters = common_prefix(earlier, messages), 0
    new = messages[shared:]
    if new and shared < len(earlier):
        characters = common_prefix(earlier[shared]["content"], new[0]["content"])
        characters = characters if characters >= _LONG_MESSAGE else 0
        new[0] = {**new[0], "content": new[0]["content"][characters:]}
    parts: list[Message | tuple[int, int]] = list(new[: bool(characters)])
    place = len(parts)
    while place < len(new):  # A window keeps the end of the earlier prompt, and not its start.
        start = next((n for n in range(shared, len(earlier)) if earlier[n : n + 2] == new[place : place + 2]), None)
        length = 1 if start is None else common_prefix(earlier[start:], new[place:])
        parts.append(new[place] if start is None else (start, start + length))
        place += length
    return PromptDelta(call=call, messages=shared, characters=characters, new=parts)


def read_episodes(file: Path) -> Iterator[Episode]:
    for number, line in enumerate(complete_lines(file), 1):
        try:
            yield Episode.model_validate_json(line)
        except ValidationError:
            raise UserError(f"{file}, line {number}, is not an episode; delete that line.") from None
