"""Charts, as images to embed."""

import base64
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from silotune.schema.stats import Noisy
from silotune.schema.study import Estimate

Line = Mapping[int, float]
"""A value for some of the rounds."""

# Okabe and Ito's colours, with markers as well for pages printed in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS = "os^Dv"
_MOST_NAMED = 14
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "silotune",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}


@dataclass
class Chart:
    title: str
    note: str = ""
    source: str = ""
    """A `data:` address. As an image, the SVG can run nothing and fetch nothing."""


def lines(
    title: str,
    series: Mapping[str, Line],
    note: str = "",
    *,
    events: Sequence[int] = (),
    level: float | None = None,
    shares: bool = False,
) -> Chart:
    """`events` are rounds to mark, and `level` is a value to mark."""
    from matplotlib.ticker import MaxNLocator, PercentFormatter

    chart = Chart(title, note)
    with _axes(chart, 2.9) as axes:
        for at, (name, line) in enumerate(series.items()):
            style = {"color": _COLOURS[at % len(_COLOURS)], "marker": _MARKERS[at % len(_MARKERS)], "label": name}
            crowd = {"color": "#888888", "alpha": 0.4, "marker": "."}
            axes.plot(list(line), list(line.values()), markersize=4, **crowd if len(series) > _MOST_NAMED else style)
        for at, event in enumerate(events):
            axes.axvline(event, color="#777777", linestyle=":", label=None if at else "noise lowered")
        if level is not None:
            axes.axhline(level, color="#777777", linestyle="--", linewidth=1)
        if shares:
            axes.set_ylim(0, 1.05)
            axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_xlabel("round")
        if axes.get_legend_handles_labels()[0]:
            axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return chart


def left_over_time(points: Sequence[tuple[datetime, float]], now: datetime) -> Chart:
    """What was left of a budget after each run, by when the run began."""
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.ticker import PercentFormatter

    chart, first, last = Chart("What is left of the budget, over time"), points[0][0], points[-1][0]
    margin = max((last - first) / 20, timedelta(minutes=30))
    times, left = zip((first - margin, 1.0), *points, (max(last, min(last + margin, now)), points[-1][1]), strict=True)
    with _axes(chart, 2.2) as axes:
        axes.step(times, left, where="post", color=_COLOURS[0])
        axes.fill_between(times, left, step="post", color=_COLOURS[0], alpha=0.15, linewidth=0)
        axes.set(xlim=(times[0], times[-1]), ylim=(0, 1.05), ylabel="left")
        axes.yaxis.set_major_formatter(PercentFormatter(1.0))
        axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    return chart


def ranges(title: str, estimates: Mapping[str, Estimate], note: str = "") -> Chart:
    chart = Chart(title, note)
    with _axes(chart, max(2.9, 0.3 * len(estimates))) as axes:
        for at, (name, each) in enumerate(estimates.items()):
            colour = _COLOURS[name == "job"]
            axes.plot(each.value, at, "o", color=colour)
            if each.low is not None:
                axes.hlines(at, each.low, each.high, color=colour)
        axes.set_yticks(range(len(estimates)), list(estimates))
        axes.set_ylim(len(estimates) - 0.5, -0.5)
    return chart


def bars(title: str, counts: Mapping[str, Noisy]) -> Chart:
    chart = Chart(title, "The thin lines are 95% intervals.")
    with _axes(chart, max(2.2, 0.26 * len(counts))) as axes:
        values, margins = zip(*((each.value, each.high - each.value) for each in counts.values()), strict=True)
        axes.barh(range(len(counts)), values, xerr=margins, color=_COLOURS[5], zorder=2)
        axes.set_yticks(range(len(counts)), list(counts))
        axes.set(ylim=(len(counts) - 0.5, -0.5), xlabel="units")
    return chart


def curves(
    title: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    x: str,
    y: str,
    diagonal: str = "",
    *,
    dots: bool = False,
) -> Chart:
    """In the unit square. `diagonal` says what that line means, where it is drawn."""
    chart = Chart(title, diagonal)
    with _axes(chart, 3.4) as axes:
        if diagonal:
            axes.plot([0, 1], [0, 1], color="#777777", linestyle="--", linewidth=1)
        for at, (name, points) in enumerate(series.items()):
            style = {"color": _COLOURS[at % len(_COLOURS)], "marker": _MARKERS[at % len(_MARKERS)], "label": name}
            style = {"color": "#888888"} if len(series) > _MOST_NAMED else style
            axes.plot([p[0] for p in points], [p[1] for p in points], markersize=3, markevery=1 if dots else 8, **style)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x, ylabel=y)
        if axes.get_legend_handles_labels()[0]:
            axes.figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return chart


def roc(title: str, curves: Mapping[str, Sequence[tuple[float, float]]]) -> Chart:
    """On log axes, since an attack that is sure of a few people matters more than one that is right on average."""
    chart = Chart(title, "The dashed line is guessing.")
    least = min(x for points in curves.values() for x, _ in points if x > 0) / 2
    with _axes(chart, 3.4) as axes:
        axes.loglog([least, 1], [least, 1], color="#777777", linestyle="--", linewidth=1)
        for at, (name, points) in enumerate(curves.items()):
            style = {"color": _COLOURS[at], "marker": _MARKERS[at], "markersize": 3, "markevery": 0.1}
            axes.plot([x for x, _ in points], [max(y, least) for _, y in points], label=name, **style)
        axes.set(xlim=(least, 1), ylim=(least, 1), xlabel="false-positive rate", ylabel="true-positive rate")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.legend(frameon=False)
    return chart


@contextmanager
def _axes(chart: Chart, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        # The browser draws the text, so it does not matter which scripts this machine's fonts lack.
        warnings.filterwarnings("ignore", message="(Glyph|Matplotlib currently does not support|constrained_layout)")
        axes = Figure(figsize=(4.6, height), layout="constrained").subplots()
        axes.grid(color="#e8e8e8")
        yield axes
        svg = io.BytesIO()
        axes.figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))  # type: ignore[union-attr]
    chart.source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
