"""The HTML page, which fetches nothing. Its episodes are compressed in small packs that it opens one at a time."""

import base64
import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from abbel_cli.core.records import Episode
from abbel_cli.reporting.charts import Chart
from abbel_cli.util.sequences import grouped

PACK_EPISODES = 32
_TASK_CHARACTERS = 80


@dataclass(frozen=True)
class Pack:
    entries: list[list[Any]]
    """What the list shows of each episode: index, outcome, reward, turns and the start of its task."""
    data: str
    """The transcripts: JSON, deflated, in base64."""


@dataclass
class TranscriptGroup:
    """The transcripts of one summary row, or of one training step."""

    source: str
    step: int | None
    training: bool = False
    count: int = 0
    _packs: list[Pack] = field(default_factory=list)
    _waiting: dict[int, list[tuple[list[Any], dict[str, Any]]]] = field(default_factory=dict)

    def add(self, episode: Episode) -> None:
        """Adds an episode to the pack of its task index. Packing in the stored order would favour short episodes."""
        self.count += 1
        waiting = self._waiting.setdefault(block := episode.index // PACK_EPISODES, [])
        waiting.append((_entry(episode), _transcript(episode)))
        if len(waiting) == PACK_EPISODES:
            self._pack(block)

    def packs(self) -> list[Pack]:
        """Returns the packs in task order, after packing whatever still waits."""
        for block in list(self._waiting):
            self._pack(block)
        return sorted(self._packs, key=lambda pack: pack.entries[0][0])

    def _pack(self, block: int) -> None:
        entries, transcripts = zip(*sorted(self._waiting.pop(block), key=lambda pair: pair[0][0]))
        text = json.dumps(transcripts, separators=(",", ":"))
        self._packs.append(Pack(list(entries), base64.b64encode(zlib.compress(text.encode())).decode()))


def fitting(groups: Iterable[TranscriptGroup], budget: float) -> list[tuple[TranscriptGroup, Pack]]:
    """Returns the packs that fit in `budget` bytes: evaluations before training, and a share of every group first."""
    packs = [(group, place, pack) for group in groups for place, pack in enumerate(group.packs())]
    kept = set()
    for _, _, pack in sorted(packs, key=lambda one: (one[0].training, one[1], -(one[0].step or 0))):
        budget -= len(pack.data) + len(json.dumps(pack.entries))
        if budget >= 0:
            kept.add(id(pack))
    return [(group, pack) for group, _, pack in packs if id(pack) in kept]


def _entry(episode: Episode) -> list[Any]:
    outcome = "error" if episode.end in ("error", "fault") else "success" if episode.success else "failure"
    task = " · ".join(_text(value) for value in episode.task.values())[:_TASK_CHARACTERS]
    return [episode.index, outcome, episode.reward, len(episode.turns), task]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _transcript(episode: Episode) -> dict[str, Any]:
    slips = {call.turn: call.reply for call in episode.calls if call.kind == "action" and not call.parsed}
    facts = {"end": episode.end, "error": episode.error, "mode": episode.mode, **episode.metrics}
    facts |= {"peak tokens": episode.peak_tokens, "advantage": episode.advantage}
    return {
        "task": [[name, _text(value)] for name, value in episode.task.items()],
        "facts": [[name, value] for name, value in facts.items() if value is not None],
        "turns": [
            turn.model_dump(exclude_defaults=True) | ({"reply": slips[number]} if number in slips else {})
            for number, turn in enumerate(episode.turns)
        ],
    }


_ASSETS = Path(__file__).parent / "assets"


def render_page(
    charts: Sequence[tuple[Chart, Path]], packs: Sequence[tuple[TranscriptGroup, Pack]], content: Mapping[str, Any]
) -> Iterator[str]:
    """Returns the page in pieces. Every value is escaped, and the content policy lets only its own script run."""
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    script, style = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("browser.js", "page.css"))
    figures = [(chart, base64.b64encode(png.read_bytes()).decode()) for chart, png in charts]
    return templates.get_template("page.html").generate(
        content,
        sections=grouped(figures, lambda figure: figure[0].section),
        index=[{"source": group.source, "step": group.step, "entries": pack.entries} for group, pack in packs],
        packs=[pack.data for _, pack in packs],
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
