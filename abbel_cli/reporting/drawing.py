"""Drawing charts with matplotlib, without pyplot, so that no window or global backend is involved."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from math import ceil
from pathlib import Path
from textwrap import fill
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator, PercentFormatter
from matplotlib.transforms import Bbox

from abbel_cli.reporting.charts import Chart, Panel, ScatterSeries, Series
from abbel_cli.reporting.results import Point
from abbel_cli.util.numbers import number, percent
from abbel_cli.util.sequences import grouped

_COLOURS = list(TABLEAU_COLORS)
_MARKERS = "osD^vPX"
_DASHES: tuple[Any, ...] = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)))
_INK, _GREY = "#1f2733", "#6b7482"
_MOST_MARKERS = 24
_THEME: dict[Any, Any] = {
    "text.parse_math": False,  # A name with dollar signs stays text.
    "text.usetex": False,
    "pdf.fonttype": 42,
    "font.size": 9.5,
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.labelcolor", "ytick.labelcolor"), _INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), "#b9c0cb"),
    **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
    **dict.fromkeys(("figure.constrained_layout.w_pad", "figure.constrained_layout.h_pad"), 0.08),
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titlecolor": _GREY,
    "grid.color": "#e9ecf1",
}


@dataclass(frozen=True)
class LineStyle:
    colour: str
    shade: int = 0
    """Tells apart the settings of one colour."""
    marker: int = 0

    @property
    def line(self) -> dict[str, Any]:
        dashes, marker = _DASHES[self.shade % len(_DASHES)], _MARKERS[(self.marker + self.shade) % len(_MARKERS)]
        return {"color": self.colour, "linestyle": dashes, "marker": marker, "markersize": 4.5}


def looks(points: Sequence[Point], other_labels: Iterable[str]) -> dict[str, LineStyle]:
    """Returns a colour for each setting; or, with models crossed with modes, a colour a model and a shade a mode."""
    cells = {point.label: point.first.row_id for point in points}
    models, modes = (list(dict.fromkeys(getattr(c, name) for c in cells.values())) for name in ("model", "mode"))
    distinct = len({(row_id.model, row_id.mode) for row_id in cells.values()}) == len(cells)
    colours = dict(zip(models, cycle(_COLOURS)))
    found = {}
    if distinct and 1 < len(models) < len(cells):
        found = {label: LineStyle(colours[row_id.model], modes.index(row_id.mode)) for label, row_id in cells.items()}
    for place, label in enumerate(dict.fromkeys([*cells, *other_labels])):
        found.setdefault(label, LineStyle(_COLOURS[place % len(_COLOURS)], place // len(_COLOURS), place))
    return found


def draw(chart: Chart, looks: dict[str, LineStyle], files: Sequence[Path]) -> None:
    with matplotlib.rc_context(_THEME), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _figure(chart, looks)
        _separate_labels(figure)
        for file in files:
            undated = {"CreationDate": None} if file.suffix == ".pdf" else None
            figure.savefig(file, dpi=160, metadata=undated)


def _figure(chart: Chart, looks: dict[str, LineStyle]) -> Figure:
    count = len(chart.panels)
    columns = 2 if count == 4 else min(count, 3)
    rows = ceil(count / columns)
    bars = [label for label in looks if any(label in panel.bars for panel in chart.panels)]
    legend = {name: handle for panel in chart.panels for name, handle in _legend(panel, looks).items()}
    width = {1: 5.8, 2: 9.6, 3: 11.8}[columns]
    across = max(1, min(len(legend), int(width / (0.75 + 0.075 * max(map(len, legend), default=0)))))
    legend_rows = ceil(len(legend) / across)
    height = rows * (0.9 + (0.42 if count == 1 else 0.26) * len(bars) if bars else 3.1 if count == 1 else 2.6)
    figure = Figure(figsize=(width, height + 0.5 + 0.21 * legend_rows), layout="constrained")
    figure.suptitle(_plain(chart.title), x=0.012, ha="left", fontsize=12, fontweight="bold")
    for place, panel in enumerate(chart.panels):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set(
            title=fill(_plain(panel.title), 60 if count == 1 else 42), xlabel=_plain(panel.x), ylabel=_plain(panel.y)
        )
        if bars:
            _bars(axes, panel, bars, looks, named=place % columns == 0)
        else:
            _lines(axes, panel, looks)
    if legend:
        order = {_plain(label): place for place, label in enumerate(looks)}
        names = sorted(legend, key=lambda name: order.get(name, len(order)))
        across = ceil(len(names) / legend_rows)
        figure.legend([legend[n] for n in names], names, loc="outside lower center", ncols=across, handlelength=2.6)
    return figure


def _plain(text: str) -> str:
    text = "".join(c if c.isprintable() else " " for c in text)
    return text if len(text) <= 60 else f"{text[:29]}…{text[-30:]}"


def _style(mark: Series | ScatterSeries, looks: dict[str, LineStyle]) -> dict[str, Any]:
    role = mark.role if isinstance(mark, Series) else "measured"
    line = looks.get(mark.label, LineStyle(_GREY)).line
    if role == "published":
        return line | {"linestyle": _DASHES[2], "linewidth": 1.3, "markerfacecolor": "white", "markersize": 4.5}
    if role == "level":
        return line | {"linestyle": _DASHES[1], "linewidth": 1.1, "marker": ""}
    return line | ({"linestyle": _DASHES[2], "marker": ""} if role == "history" else {}) | {"linewidth": 1.7}


def _legend(panel: Panel, looks: dict[str, LineStyle]) -> dict[str, Line2D]:
    marks: list[Series | ScatterSeries] = [*(series for series in panel.series if series.points), *panel.scatters]
    roles = grouped(marks, lambda mark: mark.role if isinstance(mark, Series) else "measured")
    legend = {_plain(mark.label): Line2D([], [], **_style(mark, looks)) for mark in roles["measured"] + roles["level"]}
    for role in ("published", "history"):
        if roles[role]:
            legend[role] = Line2D([], [], **_style(Series("", {}, role), {}))
    return legend


def _lines(axes: Axes, panel: Panel, looks: dict[str, LineStyle]) -> None:
    for series in panel.series:
        if series.points:
            _series(axes, series, _style(series, looks))
    for scatter in panel.scatters:
        _scatter(axes, scatter, _style(scatter, looks))
    _x_axis(axes, panel)
    if panel.share:
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set_ylim(-0.04, 1.04)
    elif panel.from_zero:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def _x_axis(axes: Axes, panel: Panel) -> None:
    if panel.is_log:
        axes.set(xscale="log", xlabel=f"{axes.get_xlabel()} (log scale)")
        low, high = axes.get_xlim()
        axes.xaxis.set_major_locator(LogLocator(subs=(1,) if high > 100 * low else (1, 3), numticks=6))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=bool(panel.series), steps=[1, 2, 5, 10]))
    along = axes.xaxis.get_transform().transform(list(panel.ticks))
    if len(along) > 1 and min(along[1:] - along[:-1]) > (along[-1] - along[0]) / 12:  # Closer ticks would overprint.
        axes.xaxis.set_major_locator(FixedLocator(panel.ticks))
    axes.xaxis.set_major_formatter("{x:,.10g}")


def _separate_labels(figure: Figure) -> None:
    """Moves each point's label to a free corner of its point, or hides it if there is none."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for axes in figure.axes:
        taken: list[Bbox] = []
        for label in (text for text in axes.texts if isinstance(text, Annotation) and not text.get_in_layout()):
            for x, y in product((5, -5), (-11, 4)):
                label.set(position=(x, y), horizontalalignment="left" if x > 0 else "right")
                box = label.get_window_extent()
                if not box.count_overlaps(taken) and axes.bbox.containsx(box.x0) and axes.bbox.containsx(box.x1):
                    taken.append(box)
                    break
            else:
                label.set_visible(False)


def _series(axes: Axes, series: Series, style: dict[str, Any]) -> None:
    xs = sorted(series.points)
    means, sems = zip(*(series.points[x] for x in xs))
    band = {"color": style["color"], "alpha": 0.14, "linewidth": 0}
    if series.role == "level":
        axes.axhline(means[0], **style)
        axes.axhspan(means[0] - sems[0], means[0] + sems[0], **band)
    elif len(xs) == 1:
        axes.errorbar(xs, means, sems if any(sems) else None, **style)
    else:
        axes.plot(xs, means, markevery=[] if len(xs) > _MOST_MARKERS else None, **style)
        axes.fill_between(xs, [m - s for m, s in zip(means, sems)], [m + s for m, s in zip(means, sems)], **band)


def _scatter(axes: Axes, scatter: ScatterSeries, style: dict[str, Any]) -> None:
    (xs, x_sems), (ys, y_sems) = (zip(*(mark[axis] for mark in scatter.marks)) for axis in (0, 1))
    axes.errorbar(xs, ys, y_sems, x_sems, fmt="none", ecolor=style["color"], elinewidth=1, alpha=0.4)
    axes.plot(xs, ys, **style)[0].set(markersize=6 if len(xs) > 1 else 8, linewidth=1.2, alpha=0.85)
    axes.margins(0.2, 0.12)
    for x, y, text in scatter.marks:
        if text:
            label = axes.annotate(_plain(text), (x.mean, y.mean), (0, 0), textcoords="offset points", in_layout=False)
            label.set(size=8, color=style["color"])


def _bars(axes: Axes, panel: Panel, labels: Sequence[str], looks: dict[str, LineStyle], named: bool) -> None:
    for place, label in enumerate(labels):
        if label in panel.bars:
            (mean, sem), look = panel.bars[label], looks[label]
            colour = (look.colour, 0.9 * 0.68**look.shade)
            axes.barh(place, mean, 0.72, xerr=sem, color=colour, error_kw={"ecolor": _INK, "elinewidth": 1})
            text = percent(mean, 0) if panel.share else number(mean, 1)
            axes.annotate(text, (mean + sem, place), (4, 0), textcoords="offset points", va="center", fontsize=8.5)
    axes.set_yticks(range(len(labels)), [_plain(label) if named else "" for label in labels])
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.grid(False, axis="y")
    axes.margins(x=0.14)
    if panel.share:
        axes.set(xlim=(0, 1.16), xticks=[0, 0.25, 0.5, 0.75, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
