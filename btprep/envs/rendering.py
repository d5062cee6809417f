"""Draws an episode as an image. It avoids pyplot and backtrader's plots, which would choose a Matplotlib backend."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.dates import ConciseDateFormatter
from matplotlib.figure import Figure

from btprep.market.panels import MarketData

LONG, SHORT, INK = "#14855c", "#c8402f", "#1b2230"
MAX_NAMED = 8  # assets in a legend


def draw(market_data: MarketData, row: int, trail: np.ndarray) -> np.ndarray:
    """Return an RGB image [540, 960, 3]. `trail` has the equity and each asset's size at each close up to `row`."""
    rows, symbols = slice(row + 1 - len(trail), row + 1), list(market_data.locate(row)[0].instruments)
    bars = market_data.at(rows)
    close = pd.DataFrame(bars.adjusted_close, market_data.times[rows].tz_localize(None), symbols)
    equity, held = trail[:, 0], 0 * close + bars.value(trail[:, 1:], bars.close) / trail[0, 0]

    figure = Figure((9.6, 5.4), dpi=100, layout="constrained")
    top, middle, bottom = figure.subplots(3, sharex=True, height_ratios=[2.4, 1, 1.4])
    draw_assets = _one_asset if len(symbols) == 1 else _several_assets
    draw_assets(top, middle, close.where(market_data.bars.present[rows]), held)
    top.set_title(f"{close.index[-1]}    {equity[-1] / equity[0] - 1:+.2%}", loc="left")
    middle.set_ylabel("held /\nfirst equity")
    bottom.plot(close.index, equity, color=INK, linewidth=1)
    bottom.set_ylabel("equity")
    bottom.xaxis.set_major_formatter(ConciseDateFormatter(bottom.xaxis.get_major_locator()))
    for axes in figure.axes:
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.spines[["top", "right"]].set_visible(False)

    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3].copy()


def _one_asset(top: Axes, middle: Axes, close: pd.DataFrame, held: pd.DataFrame) -> None:
    top.plot(close, color=INK, linewidth=1)
    top.set_ylabel(close.columns[0] or "close", parse_math=False)
    for part, color in ((held.clip(lower=0), LONG), (held.clip(upper=0), SHORT)):
        middle.fill_between(part.index, part.iloc[:, 0], step="pre", color=color, linewidth=0)


def _several_assets(top: Axes, middle: Axes, close: pd.DataFrame, held: pd.DataFrame) -> None:
    lines = top.plot(close / close.bfill().iloc[0], linewidth=1)
    top.set_ylabel("close / first")
    middle.step(held.index, held, linewidth=1)
    if len(lines) <= MAX_NAMED:
        for text in top.legend(lines, close.columns, loc="upper left", ncols=len(lines), frameon=False).get_texts():
            text.set_parse_math(False)
