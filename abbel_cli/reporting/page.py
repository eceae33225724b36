"""The HTML page. It holds its figures, style, script and episodes, and may fetch nothing."""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from abbel_cli.reporting.charts import Chart
from abbel_cli.reporting.grouping import grouped
from abbel_cli.reporting.transcripts import Pack, Shelf

_ASSETS = Path(__file__).parent / "assets"


def render_page(
    charts: Sequence[tuple[Chart, Path]], packs: Sequence[tuple[Shelf, Pack]], content: Mapping[str, Any]
) -> Iterator[str]:
    """The page in pieces. Every value is escaped, and the content policy lets only the page's own script run."""
    templates = Environment(loader=FileSystemLoader(_ASSETS), autoescape=True, undefined=StrictUndefined)
    script, style = ((_ASSETS / name).read_text(encoding="utf-8") for name in ("browser.js", "page.css"))
    figures = [(chart, _base64(png.read_bytes())) for chart, png in charts]
    return templates.get_template("page.html").generate(
        content,
        sections=grouped(figures, lambda figure: figure[0].section),
        index=[{"source": shelf.source, "step": shelf.step, "entries": pack.entries} for shelf, pack in packs],
        packs=[pack.data for _, pack in packs],
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
