"""Matplotlib figures in one style, as SVG images that are embedded in a page."""

import base64
import io
import re
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib import dates, style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator

from btprep.evaluation.reports import page

AGENT, MARKET, RANDOM, GAIN, LOSS, INK = "#1d5fd1", "#6b7280", "#d99a2b", "#14855c", "#c8402f", "#1b2230"
BASELINES = RANDOM, GAIN, LOSS, "#8a4fc7", "#1aa3b8", MARKET
WIDE, NARROW, PHONE, LINE = 10.0, 3.3, 4.0, 0.15  # inches
WIDEST_LINEAR = 20  # curves with max / min above this get a logarithmic scale
PHONE_CHARACTERS = 52  # that fit across a chart on a phone
SPANS_AN_INCH = 50  # a long series is drawn as the extremes of each span

STYLE = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#c9ced8",
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.labelcolor": "#566072",
    "axes.spines.left": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.xmargin": 0,
    "date.converter": "concise",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "font.size": 9,
    "grid.color": "#edeff3",
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "svg.fonttype": "none",
    "svg.hashsalt": "btprep",  # the same figure gives the same bytes
    "text.color": INK,
    "text.parse_math": False,  # a name may have dollar signs in it
    "xtick.color": "#c9ced8",
    "xtick.labelcolor": "#566072",
    "ytick.labelcolor": "#566072",
    "ytick.left": False,
}


@dataclass
class Chart:
    """The axes to draw on, and the figure's `html`, which is empty until the `chart` block ends."""

    axes: list[Axes]
    html: Markup


@contextmanager
def chart(caption: str, rows: int = 1, height: float = 3.0, width: float = WIDE) -> Iterator[Chart]:
    """Yield stacked axes to draw on, the first the tallest. The user's own Matplotlib settings are ignored."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with fonts of its own
        figure = Figure((width, height), layout="constrained")
        axes = figure.subplots(rows, sharex=True, squeeze=False, height_ratios=[2.6] + [1] * (rows - 1))
        made = Chart(list(axes[:, 0]), Markup())
        yield made
        image = _as_image(figure)
        on_a_phone = _as_image(_fitted_to_a_phone(figure)) if width > PHONE else ""
    made.html = page.part("figure", caption, image, on_a_phone)


def _as_image(figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    # A hundredth of a point is fine enough for a line, and Matplotlib's millionths would swell the page.
    svg = re.sub(rb'<path d="[^"]*"', lambda path: re.sub(rb"(\.\d\d)\d+", rb"\1", path[0]), image.getvalue())
    return base64.b64encode(svg).decode()


def _fitted_to_a_phone(figure: Figure) -> Figure:
    """Lay a wide figure out again in a narrow one. Scaled down as it is, its text would be too small to read."""
    height = figure.get_figheight()
    for axes in figure.axes:
        labels = [textwrap.wrap(label.get_text(), PHONE_CHARACTERS // 2) for label in axes.get_yticklabels()]
        if (lines := max(map(len, labels), default=0)) > 1:  # such as the names of features
            axes.set_yticks(axes.get_yticks(), map("\n".join, labels))
            axes.set_xlabel(textwrap.fill(axes.get_xlabel(), PHONE_CHARACTERS // 2))
            height += LINE * ((lines - 1) * len(labels) + 1)
        for drawn in (x for x in axes.lines if x.get_linestyle() != "None"):
            x, y = drawn.get_data(orig=False)
            kept = thinned(pd.Series(y, x), int(SPANS_AN_INCH * PHONE / 2))
            drawn.set_data(kept.index.to_numpy(), kept.to_numpy())
        if isinstance(locator := axes.xaxis.get_major_locator(), dates.AutoDateLocator):
            locator.minticks, locator.maxticks = 2, dict.fromkeys(locator.maxticks, 6)
        if key := axes.get_legend():
            legend(axes, columns=max(PHONE_CHARACTERS // max(len(x.get_text()) + 6 for x in key.texts), 1))
    figure.set_size_inches(PHONE, height)
    return figure


def line(axes: Axes, series: pd.Series, **options: Any) -> None:
    axes.plot(thinned(series, int(SPANS_AN_INCH * axes.figure.bbox.width / axes.figure.dpi)), **options)


def thinned(series: pd.Series, count: int) -> pd.Series:
    """Downsample a series to its ends and the extremes of each of `count` spans, so that no spike is lost."""
    series = series[np.isfinite(series)]
    if len(series) <= 2 * count:
        return series
    length = -(-len(series) // count)
    spans = np.pad(series.to_numpy(), (0, -len(series) % length), mode="edge").reshape(-1, length)
    starts = length * np.arange(len(spans))
    return series.iloc[np.unique(np.r_[0, starts + spans.argmin(1), starts + spans.argmax(1), len(series) - 1])]


def as_percent(axes: Axes) -> None:
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{round(100 * y, 9) + 0.0:,.7g}%"))


def needs_log_scale(*curves: pd.DataFrame | pd.Series) -> bool:
    values = np.concatenate([x.to_numpy().ravel() for x in curves])
    return bool(0 < WIDEST_LINEAR * np.nanmin(values) < np.nanmax(values))


def as_multiples(axes: Axes) -> None:
    """Give the y axis a logarithmic scale, labelled in multiples."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    steps = LogLocator(subs=(1, 2, 5) if high < 1000 * low else (1,))
    axes.yaxis.set_major_locator(steps if high > 5 * low else MaxNLocator(6))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:,.7g}\N{MULTIPLICATION SIGN}"))
    axes.minorticks_off()


def legend(axes: Axes, columns: int = 6) -> None:
    """Put the legend above the plot, where it hides nothing."""
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.2, borderpad=0)
