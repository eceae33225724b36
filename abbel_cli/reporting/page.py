"""The HTML page, which fetches nothing."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from abbel_cli.reporting.charts import Chart
from abbel_cli.reporting.transcripts import Pack, TranscriptGroup
from abbel_cli.util.sequences import grouped

_ASSETS = Path(__file__).parent / "assets"
_SCRIPTS = ("text.js", "store.js", "transcript.js", "browser.js")


def render_page(
    leading: Sequence[tuple[Chart, Path]],
    others: Sequence[tuple[Chart, Path]],
    groups: Sequence[tuple[TranscriptGroup, list[Pack]]],
    content: Mapping[str, Any],
) -> Iterator[str]:
    """Returns the page in pieces. Every value is escaped, and the content policy lets only its own script run."""
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    script = "\n".join((_ASSETS / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    index = [
        {"source": group.source, "step": group.step, "stored": group.count, "packs": [pack.entries for pack in packs]}
        for group, packs in groups
    ]
    return templates.get_template("page.html").generate(
        content,
        leading=leading,
        sections=grouped(others, lambda figure: figure[0].section),
        encoded=lambda png: base64.b64encode(png.read_bytes()).decode(),
        index=index,
        packs=[pack for _, packs in groups for pack in packs],
        style=(_ASSETS / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
