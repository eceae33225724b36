"""Episodes as the page holds them: compressed in small packs, which it opens one at a time."""

import base64
import json
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic_core import to_json

from abbel_cli.core.diagnosis import explain_end
from abbel_cli.core.metrics import as_text, task_text
from abbel_cli.core.records import Call, Episode, Message, task_hash
from abbel_cli.util.secrets import mask
from abbel_cli.util.sequences import common_prefix

PACK_EPISODES, PACK_BYTES = 32, 4e6
_TASK_CHARACTERS = 80
_TURNS_PER_CALLS = 4
"""Where not everything fits, this many packs of turns are kept for each pack of calls."""


class _Record(NamedTuple):
    entry: dict[str, Any]
    turns: bytes
    calls: bytes


@dataclass(frozen=True)
class Pack:
    entries: list[dict[str, Any]]
    """What the list shows and filters by."""
    turns: str
    """Each episode's task and turns, which a search reads: JSON, deflated, in base64."""
    calls: str
    """Each episode's prompts and raw replies, likewise. Empty if they did not fit in the page."""


@dataclass
class TranscriptGroup:
    """The transcripts of one summary row, or of one training step."""

    step: int | None
    training: bool = False
    source: str = ""
    """Its name in the page, which is known once all folders are read."""
    count: int = 0
    _packs: list[Pack] = field(default_factory=list)
    _waiting: dict[int, list[_Record]] = field(default_factory=dict)

    def add(self, episode: Episode) -> None:
        """Adds an episode to the pack of its task index. Packing in the stored order would favour short episodes."""
        self.count += 1
        waiting = self._waiting.setdefault(block := episode.index // PACK_EPISODES, [])
        waiting.append(_Record(_entry(episode), _json(_turns(episode)), _json(_calls(episode))))
        if len(waiting) == PACK_EPISODES or sum(len(one.turns) + len(one.calls) for one in waiting) > PACK_BYTES:
            self._pack(block)

    def packs(self) -> list[Pack]:
        """Returns the packs in task order, after packing whatever still waits."""
        for block in list(self._waiting):
            self._pack(block)
        return sorted(self._packs, key=lambda pack: pack.entries[0]["index"])

    def _pack(self, block: int) -> None:
        entries, turns, calls = zip(*sorted(self._waiting.pop(block), key=lambda one: one.entry["index"]))
        self._packs.append(Pack(list(entries), _compressed(turns), _compressed(calls)))


def _json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null", fallback=str)


def _compressed(records: Iterable[bytes]) -> str:
    text = mask(f"[{b','.join(records).decode()}]")
    return base64.b64encode(zlib.compress(text.encode())).decode()


def fitting(groups: Iterable[TranscriptGroup], budget: float) -> list[tuple[TranscriptGroup, list[Pack]]]:
    """Returns what fits in `budget` bytes: evaluations before training, and a share of every group first."""
    packed = [(group, group.packs()) for group in groups]
    parts = [
        ((group.training, place * _TURNS_PER_CALLS if is_calls else place, is_calls, -(group.step or 0)), pack)
        for group, packs in packed
        for place, pack in enumerate(packs)
        for is_calls in (False, True)
    ]
    kept: dict[int, Pack] = {}
    for (_, _, is_calls, _), pack in sorted(parts, key=lambda part: part[0]):
        size = len(pack.calls) if is_calls else len(pack.turns) + len(json.dumps(pack.entries))
        if size <= budget and (id(pack) in kept or not is_calls):
            budget -= size
            kept[id(pack)] = pack if is_calls else Pack(pack.entries, pack.turns, "")
    return [(group, [kept[id(pack)] for pack in packs if id(pack) in kept]) for group, packs in packed]


def _entry(episode: Episode) -> dict[str, Any]:
    troubles = {
        "wrong belief": any(turn.belief_correct is False for turn in episode.turns),
        "unparsed reply": any(not call.parsed for call in episode.calls),
        "cut-off reply": any(call.cut_off for call in episode.calls),
        "invalid action": any(turn.action is not None and not turn.valid for turn in episode.turns),
        "tool error": bool(episode.metrics.get("tool_errors")),
    }
    return {
        "index": episode.index,
        "task": task_hash(episode.task).hex(),
        "title": mask(task_text(episode.task))[:_TASK_CHARACTERS],
        "outcome": "error" if episode.end in ("error", "fault") else "success" if episode.success else "failure",
        "end": episode.end.replace("_", " "),
        "turns": len(episode.turns),
        "has": [name for name, found in troubles.items() if found],
    }


def _turns(episode: Episode) -> dict[str, Any]:
    turns = [turn.model_dump(exclude_defaults=True) for turn in episode.turns]
    for call in episode.calls:
        turns += [{"unfinished": True} for _ in range(len(turns), _turn_of(call) + 1)]
        turn = turns[_turn_of(call)]
        turn["calls"] = turn.get("calls", 0) + 1
        if call.cut_off or not call.parsed:
            turn.setdefault("slips", []).append([call.kind, call.cut_off])
        if call.kind == "action" and not call.parsed:
            turn["unparsed"] = call.reply
    for pair in episode.pairs:
        turns[_turn_of(episode.calls[pair.first])]["grade"] = pair.grades[0]
    facts = {"reward": episode.reward, "advantage": episode.advantage, "mode": episode.mode, **episode.metrics}
    facts |= {"peak_tokens": episode.peak_tokens, "uncached_tokens": episode.uncached_tokens}
    return {
        "task": [[name, as_text(value)] for name, value in episode.task.items()],
        "facts": [[name, value] for name, value in facts.items() if value is not None],
        "cause": explain_end(episode),
        "error": episode.error,
        "turns": turns,
    }


def _turn_of(call: Call) -> int:
    return max(call.turn, 0)


def _calls(episode: Episode) -> dict[str, Any]:
    """Returns the calls, with each message that they share once. A prompt names the call whose start it shares."""
    messages: dict[int, tuple[int, Message]] = {}
    calls: list[dict[str, Any]] = []
    latest: dict[str, int] = {}

    def record(call: Call, earlier: int | None) -> dict[str, Any]:
        shared = 0 if earlier is None else common_prefix(episode.calls[earlier].messages, call.messages)
        new = [messages.setdefault(id(message), (len(messages), message))[0] for message in call.messages[shared:]]
        fields = call.model_dump(exclude={"messages", "answer"}, exclude_defaults=True)
        return fields | {"turn": _turn_of(call), "prompt": [earlier, shared, new]}

    for place, call in enumerate(episode.calls):
        calls.append(record(call, latest.get(call.kind)))
        latest[call.kind] = place
    for pair in episode.pairs:
        calls.append(record(pair.second, pair.first) | {"kind": "second belief"})
        for graded, grade, advantage in zip((calls[pair.first], calls[-1]), pair.grades, pair.advantages):
            graded |= {"grade": "abstained" if grade is None else grade, "pair_advantage": advantage}
    return {"messages": [message for _, message in messages.values()], "calls": calls}
