"""The sections of a report that show where gains and losses came from: by month, drawdown, round trip and side."""

import calendar
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from markupsafe import Markup

from btprep.errors import counted
from btprep.evaluation import tear_sheet
from btprep.evaluation.breakdown import exposures_over_time, returns_of
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.reports import charts, page
from btprep.evaluation.round_trips import trade_statistics
from btprep.evaluation.statistics import beta
from btprep.evaluation.wording import in_words, number, percent, time_format

LISTED_TRIPS, LISTED_ASSETS = 50, 40
COST_MULTIPLES = {0: "No costs", 0.5: "Half", 1: "As tested", 2: "Twice", 4: "Four times"}

TRADE_STATISTICS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "count": ("Round trips", "{:,.0f}".format),
    "win_rate": ("Win rate", partial(percent, sign="")),
    "profit_factor": ("Profit factor", lambda x: "no losses" if np.isinf(x) else number(x)),
    "mean_win": ("Mean win", page.money),
    "mean_loss": ("Mean loss", page.money),
    "expectancy": ("Expectancy", page.money),
    "profit": ("Profit", page.money),
    "mean_bars": ("Mean bars held", number),
}
EXITS = {"limit": "limit on the account", "open": "still open"}


def over_time(result: BacktestRecord) -> Markup:
    equity = result.frame["equity"]
    if len(equity) < 2 or equity.nunique() == 1:
        return Markup()
    return page.section("Returns over time", _heat_map(equity), drawdowns(equity), _rolling(result))


def drawdowns(equity: pd.Series) -> Markup:
    worst, written = tear_sheet.worst_drawdowns(equity), time_format(equity.index)
    if not len(worst):
        return Markup()
    worst = worst.set_index(worst.pop("depth").map(percent).rename("Depth")).rename(columns=str.capitalize)
    dates = dict.fromkeys(["Peak", "Trough", "Recovery"], lambda time: "not yet" if pd.isna(time) else written(time))
    return page.part("heading", "Worst drawdowns") + page.table(worst, dates | {"Bars": "{:,}".format})


def round_trips(result: BacktestRecord) -> list[Markup]:
    """Render the round trips' statistics, how they ended, and a table of the last ones."""
    trips, written = result.round_trips, time_format(result.frame.index)
    if not len(trips):
        return []
    figures = trade_statistics(trips).rename(columns=str.capitalize)
    table = pd.DataFrame({label: figures.loc[name].map(text) for name, (label, text) in TRADE_STATISTICS.items()}).T
    ends = ", ".join(f"{EXITS.get(x, x.replace('_', ' '))} {n:,}" for x, n in trips["exit"].value_counts().items())
    listed = trips.tail(LISTED_TRIPS).rename(lambda row: f"{row + 1:,}")
    formats = {"side": {1: "long", -1: "short"}.__getitem__, "bars": "{:,}".format, "profit": page.money}
    formats |= dict.fromkeys(["entry_time", "exit_time"], written) | dict.fromkeys(["best", "worst"], percent)
    formats |= dict.fromkeys(["entry_price", "exit_price"], "{:,.8g}".format)
    return [
        page.table(table),
        page.note(f"A round trip runs from opening a position to leaving it, net of costs. How they ended: {ends}."),
        page.details(f"A table of the last {counted(len(listed), 'round trip')}", page.table(listed, formats)),
    ]


def other_costs(result: BacktestRecord) -> Markup:
    if not (result.costs.to_numpy() > 0).any():
        return Markup()
    found = tear_sheet.at_other_costs(result, list(COST_MULTIPLES)).rename(COST_MULTIPLES)
    table = in_words(found[["total_return", "sharpe", "max_drawdown"]].T).rename(index=str.capitalize)
    remark = "These keep the same exposures and rebates. A strategy that sees its account might have traded otherwise."
    return page.part("heading", "At other costs") + page.table(table) + page.note(remark)


def sides(result: BacktestRecord) -> Markup:
    """Render a multi-asset account's gross and net exposure, its long and short sides, and their betas."""
    if not result.market.one_account or not len(result.trades):
        return Markup()
    gains, market, held = tear_sheet.sides(result), tear_sheet.equal_weighted(result), result.exposures
    with charts.chart("What each side earned before costs: the sum of its returns, bar by bar", height=2.8) as chart:
        (axes,) = chart.axes
        for name, color in [("long", charts.GAIN), ("short", charts.LOSS)]:
            charts.line(axes, gains[name].cumsum(), color=color, label=name)
        charts.as_percent(axes)
        charts.legend(axes)
    with charts.chart("Exposure: longs plus shorts, and longs less shorts", height=2.6) as exposure:
        (axes,) = exposure.axes
        axes.axhline(0, color=charts.INK, linewidth=0.6, linestyle=":")
        for (name, x), color in zip(exposures_over_time(result).items(), (charts.MARKET, charts.AGENT), strict=True):
            charts.line(axes, x, color=color, linewidth=0.9, label=name)
        charts.as_percent(axes)
        charts.legend(axes)
    columns = {
        "Long": (gains["long"].to_numpy(), held.clip(lower=0)),
        "Short": (gains["short"].to_numpy(), held.clip(upper=0)),
        "Whole, after costs": (returns_of(result.frame["equity"].to_numpy()), held),
    }
    rows = "Sum of returns", "Mean exposure", "Beta to the equal-weighted market"
    table = {
        name: [percent(returns.sum()), percent(exposure.sum(axis=1).mean()), number(beta(returns, market))]
        for name, (returns, exposure) in columns.items()
    }
    return page.section("Long and short", exposure.html, chart.html, page.table(pd.DataFrame(table, rows)))


def by_asset(result: BacktestRecord) -> Markup:
    """Render what each asset of one account earned and cost."""
    if not result.market.one_account or not len(result.trades) or result.by_asset.empty:
        return Markup()
    table = tear_sheet.best_and_worst(result.by_asset, LISTED_ASSETS)
    table = pd.concat([table, table.sum().to_frame("(all)").T])
    table = table.rename(columns=lambda x: x.replace("_", " ").capitalize())
    remark = "In money, best first. Later bars weigh more where the equity has grown."
    return page.section("By asset", page.table(table, dict.fromkeys(table, number)), page.note(remark))


def _heat_map(equity: pd.Series) -> Markup:
    table = tear_sheet.monthly_returns(equity)
    months = table.drop(columns="year")
    # A month as strong as the strongest tenth has the full colour. Years are shaded among themselves.
    tones = pd.concat([x / (np.nanquantile(x.abs(), 0.9) or 1) for x in (months, table[["year"]])], axis=1)
    texts = table.round(4).map(lambda x: "" if np.isnan(x) else percent(x))
    cells = zip(texts.to_numpy(), tones.clip(-1, 1).fillna(0).round(2).to_numpy(), strict=True)
    rows = [list(zip(*row, strict=True)) for row in cells]
    names = [*calendar.month_abbr[1:], "Year"]
    return page.part("heading", "By month") + page.part("heat_map", names, list(zip(table.index, rows, strict=True)))


def _rolling(result: BacktestRecord) -> Markup:
    window = tear_sheet.rolling_window(result.frame.index)
    if len(result.frame) < 2 * window:
        return Markup()
    found = tear_sheet.rolling_figures(result, window)
    with charts.chart(f"Over the last {window:,} bars, annualised", rows=2, height=3.4) as chart:
        top, bottom = chart.axes
        top.axhline(0, color=charts.INK, linewidth=0.6, linestyle=":")
        charts.line(top, found["sharpe"].fillna(0).iloc[window - 1 :], color=charts.AGENT, linewidth=0.9)
        charts.line(bottom, found["volatility"], color=charts.MARKET, linewidth=0.9)
        top.set_ylabel("Sharpe ratio")
        bottom.set(ylabel="volatility", ylim=(0, None))
        charts.as_percent(bottom)
    return page.part("heading", "Rolling Sharpe ratio and volatility") + chart.html
