"""What a figure shows, apart from how it is drawn."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from abbel_cli.reporting.pooling import Estimate


@dataclass(frozen=True)
class Series:
    """One setting's marks in a panel."""

    label: str
    points: Mapping[float, Estimate]
    role: Literal["measured", "published", "level", "history"] = "measured"
    """A level has one point, and is drawn across the panel. A history is what a setting's belief replaces."""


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
    may_be_log: bool = False
    """Whether x goes on a log axis when its values span a factor of ten or more."""
    ticks: Sequence[float] = ()

    @property
    def is_log(self) -> bool:
        xs = [*self.ticks, *(x.mean for scatter in self.scatters for x, _, _ in scatter.marks)]
        return self.may_be_log and 0 < 10 * min(xs, default=0) <= max(xs, default=0)

    @property
    def is_flat(self) -> bool:
        """Whether all its marks have one value."""
        marks = [*self.bars.values(), *(y for scatter in self.scatters for _, y, _ in scatter.marks)]
        marks += [estimate for series in self.series for estimate in series.points.values()]
        return len({mark.mean for mark in marks}) < 2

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


def informative(charts: Iterable[Chart], always: Sequence[str]) -> list[Chart]:
    """Leaves out the charts that are empty, that are flat in every panel, or that repeat an earlier one's values."""
    kept: dict[str, Chart] = {}
    for one in charts:
        if one.panels and (one.name in always or not all(panel.is_flat for panel in one.panels)):
            values = [([s for s in p.series if s.role != "level" and s.points], p.scatters, p.bars) for p in one.panels]
            kept.setdefault(repr(values), one)
    return list(kept.values())


def words(name: str) -> str:
    return name.replace("_", " ")
