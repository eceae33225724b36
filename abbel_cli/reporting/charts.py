"""What a figure shows, apart from how it is drawn."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from abbel_cli.reporting.pooling import Estimate


@dataclass(frozen=True)
class Series:
    """One setting's marks in a panel."""

    label: str
    points: Mapping[float, Estimate]
    role: Literal["measured", "published", "level", "reference"] = "measured"
    """A level has one point, and is drawn across the panel. A reference belongs to no one setting."""


@dataclass(frozen=True)
class ScatterSeries:
    """One setting's marks in a panel where both axes are measured."""

    label: str
    marks: list[tuple[Estimate, Estimate, str]]


@dataclass(frozen=True)
class Panel:
    title: str
    x: str
    y: str
    series: list[Series] = field(default_factory=list)
    scatters: list[ScatterSeries] = field(default_factory=list)
    bars: Mapping[str, Estimate] = field(default_factory=dict)
    share: bool = False
    """Whether the values lie between 0 and 1, and are shown as percentages."""
    from_zero: bool = False

    def __bool__(self) -> bool:
        return bool(self.bars or self.scatters or any(series.points for series in self.series))


@dataclass(frozen=True)
class Chart:
    name: str
    """The stem of its files."""
    section: str
    title: str
    caption: str
    panels: list[Panel]


def chart(name: str, section: str, title: str, caption: str, panels: Iterable[Panel | None]) -> Chart:
    """Returns a chart of only the panels that have something to show."""
    return Chart(name, section, title, caption, [panel for panel in panels if panel])


def words(name: str) -> str:
    return name.replace("_", " ")
