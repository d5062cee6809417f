"""The sections of a report that need only a result: its equity, statistics, trades and costs."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes

from btprep._runtime.settings import Settings
from btprep.data.instruments import by_symbol
from btprep.errors import counted
from btprep.evaluation.baselines import Comparison
from btprep.evaluation.breakdown import break_down, cash_growth, growth_of, random_timings
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.reports import charts, page, tear_sheet
from btprep.evaluation.statistics import Benchmark, drawdown, profit
from btprep.evaluation.verdict import Verdict, judge
from btprep.evaluation.wording import STRATEGIES, extent, in_words, percent, time_format, with_commas

TONES = {"edge": "good", "loss": "bad", "ruin": "bad", "trained_on": "unfair", "look_ahead": "unfair"}
BAND_POINTS = 300

MAX_ASSETS, CLOSE_UP_BARS, LISTED_TRADES = 6, 150, 50
EXPOSURE_SPANS = 300
LONGEST_SETTING = 200  # characters, since a term by symbol may list hundreds
LONGEST_LABEL = 50  # characters, so that three fit across a chart


def result_page(
    result: BacktestRecord, comparison: Comparison, remarks: Sequence[str], trials: int | None
) -> page.Page:
    """Build the page for a result alone, with nothing about the strategy behind it."""
    market = page.part("settings", {"Market": changes(result.market, always={"fee"})})
    parts = [banner(judge([result], trials=trials), *map(page.note, remarks)), *one_account(result, comparison)]
    return page.Page("Backtest", subtitle(by_symbol(result)), [*parts, page.section("Settings", market)])


def subtitle(results: Mapping[str, BacktestRecord]) -> str:
    """Describe what was traded, and when."""
    names: list[str] = []
    for symbol, result in results.items():
        names += list(result.closes) if result.market.one_account else [symbol or result.name]
    return f"{with_commas(names, MAX_ASSETS)}: {extent(results)}" if any(names) else extent(results)


def one_account(result: BacktestRecord, comparison: Comparison) -> list[Markup]:
    """Render all the sections about one account, in the order of the page."""
    over_time = tear_sheet.over_time(result), tear_sheet.sides(result), tear_sheet.by_asset(result)
    return [equity(result), statistics(comparison), *over_time, prices(result), trades(result), costs(result)]


def changes(settings: Settings, always: set[str]) -> str:
    """List, in one line, the settings that differ from their defaults and those named in `always`."""
    built_in = next(kind for kind in type(settings).__mro__ if kind.__module__.startswith("btprep."))
    given, defaults = (x.model_dump(mode="json") for x in (settings, built_in()))
    return ", ".join(
        f"{name} = {textwrap.shorten(str(x), LONGEST_SETTING, placeholder=' ...')}"
        for name, x in given.items()
        if name in always or x != defaults.get(name)
    )


def as_headings(table: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """Capitalise the columns' names, except for those of baselines, which stay as the user wrote them."""
    return table.rename(columns=lambda name: name if name in comparison.baselines else name[0].upper() + name[1:])


def banner(verdict: Verdict, *notes: Markup) -> Markup:
    """Render the verdict at the top of a page, with its two estimates and any notes."""
    estimates = {"Return after costs": verdict.total_return, "Lead over random timing": verdict.lead}
    shown = {
        name: (percent(x.value), f"{100 * verdict.confidence:g}% interval {percent(x.low)} to {percent(x.high)}")
        for name, x in estimates.items()
        if x.low < x.high and verdict.finding != "ruin"
    }
    first, *more = verdict.sentences
    rest = first.removeprefix(verdict.headline)
    return page.part("verdict", TONES.get(verdict.finding, "unsure"), verdict.headline, rest, more, shown, notes)


def statistics(comparison: Comparison) -> Markup:
    return page.section(
        "Statistics",
        page.table(as_headings(in_words(comparison.statistics()), comparison).rename(index=str.capitalize)),
        page.note(
            "All are net of costs, and annualised from the dates of these bars. Random timing is the agent's own "
            "positions moved in time, so it has the same turnover and exposure; its figures are medians. Turnover "
            "is the value traded in a year, in multiples of the equity. Above the break-even fee the profit is gone; "
            "there is none for what loses even with no fee."
        ),
        *(_baselines(comparison) if comparison.baselines else []),
        *(_benchmark(comparison.result, comparison.benchmark) if comparison.benchmark else []),
        *map(page.note, comparison.remarks),
    )


def _baselines(comparison: Comparison) -> list[Markup]:
    def growth(result: BacktestRecord) -> pd.Series:
        return result.frame["equity"] / result.frame["equity"].iloc[0] - 1

    with charts.chart("Return after costs, beside the baselines") as chart:
        (axes,) = chart.axes
        axes.set_prop_cycle(color=charts.BASELINES)
        charts.line(axes, growth(comparison.result), color=charts.AGENT, linewidth=1.6, label="agent", zorder=3)
        for name, other in comparison.baselines.items():
            label = textwrap.shorten(name, LONGEST_LABEL, placeholder="...").lstrip("_")  # or the legend skips it
            charts.line(axes, growth(other), linewidth=0.9, label=label)
        charts.as_percent(axes)
        charts.legend(axes, columns=3)
    meaning = (
        "The lead is how much more the agent ended with, from the same start. Its interval pairs the two strategies' "
        "returns bar by bar. Where it spans 0, these bars cannot tell which is better."
    )
    return [page.note(meaning), chart.html]


def _benchmark(result: BacktestRecord, benchmark: Benchmark) -> list[Markup]:
    curves = pd.DataFrame({"benchmark": benchmark.prices, "agent": result.frame["equity"]}).dropna()
    curves /= curves.iloc[0]
    logarithmic = charts.needs_log_scale(curves)
    with charts.chart("Return after costs, beside the benchmark") as chart:
        (axes,) = chart.axes
        for (name, curve), color in zip(curves.items(), (charts.MARKET, charts.AGENT), strict=True):
            charts.line(axes, curve if logarithmic else curve - 1, color=color, label=name)
        (charts.as_multiples if logarithmic else charts.as_percent)(axes)
        charts.legend(axes)
    meaning = (
        "Beta is the slope of each column's returns on the benchmark's, and alpha is the yearly return that beta does "
        "not explain. The tracking error and the information ratio are of the returns less the benchmark's."
    )
    return [page.note(meaning), chart.html]


def equity(result: BacktestRecord) -> Markup:
    curves = result.frame[["buy_and_hold", "equity"]] / result.frame[["buy_and_hold", "equity"]].iloc[0]
    band = _random_band(result)
    logarithmic = charts.needs_log_scale(curves, band)
    base = 0 if logarithmic else 1
    with charts.chart("Return after costs, and the fall from the highest equity so far", rows=2, height=4.4) as chart:
        top, bottom = chart.axes
        for column, name, color in [("buy_and_hold", "buy_and_hold", charts.MARKET), ("equity", "agent", charts.AGENT)]:
            charts.line(top, curves[column] - base, color=color, label=STRATEGIES[name])
            charts.line(bottom, pd.Series(drawdown(curves[column].to_numpy()), curves.index), color=color, lw=0.9)
        low, high = band.to_numpy().T - base
        top.fill_between(band.index, low, high, color=charts.RANDOM, alpha=0.25, label="random timing, 9 draws in 10")
        flat = pd.Series(cash_growth(result) - base, curves.index)
        charts.line(top, flat, color=charts.INK, linewidth=0.6, linestyle=":", label="flat")
        (charts.as_multiples if logarithmic else charts.as_percent)(top)
        charts.as_percent(bottom)
        charts.legend(top)
        top.set_ylabel("equity" if logarithmic else "return")
        bottom.set_ylabel("drawdown")
    return page.section("Equity and drawdown", chart.html)


def _random_band(result: BacktestRecord) -> pd.DataFrame:
    """Return the 5th and 95th percentiles of random timing's equity, at evenly spaced bars."""
    rows = np.unique(np.linspace(0, len(result.frame) - 1, BAND_POINTS, dtype=int))
    draws = [growth_of(draw)[rows] for draw in random_timings(break_down(result))]
    return pd.DataFrame(np.quantile(draws, [0.05, 0.95], axis=0).T, result.frame.index[rows])


def prices(result: BacktestRecord) -> Markup:
    assets = _by_exposure(result)
    parts = [_price_and_position(result, asset) for asset in assets[:MAX_ASSETS]]
    if len(assets) > MAX_ASSETS:
        parts.append(page.note(f"These are the {MAX_ASSETS} of {len(assets):,} assets that the agent held most."))
    return page.section("Price and position", *parts)


def trades(result: BacktestRecord) -> Markup:
    fills = result.trades
    if not len(fills):
        return page.section("Trades", page.note("The agent never traded."))
    facts = {
        "Trades": f"{len(fills):,}",
        "Purchases": f"{(fills['size'] > 0).sum():,}",
        "Sales": f"{(fills['size'] < 0).sum():,}",
    }
    facts |= {"Limit orders that lapsed": f"{len(result.unfilled):,}"} if result.market.limit_offset is not None else {}
    listed = fills.tail(LISTED_TRADES).rename(time_format(result.frame.index)).rename_axis("time")
    formats = {"size": "{:+,.6g}".format, "fee": page.money} | dict.fromkeys(["price", "quote"], "{:,.8g}".format)
    listing = page.details(f"A table of the last {counted(len(listed), 'trade')}", page.table(listed, formats))
    return page.section("Trades", page.facts(facts), *tear_sheet.round_trips(result), _close_up(result), listing)


def costs(result: BacktestRecord) -> Markup:
    equity, amounts = result.frame["equity"], profit(result)
    amounts = amounts[(amounts != 0) | amounts.index.isin(["gross", "fee", "net"])]
    names = {"gross": "Profit before costs", "fee": "Fees", "net": "Profit after costs"}
    table = pd.DataFrame({"Money": amounts, "Of the starting equity": amounts / equity.iloc[0]})
    table = table.rename(lambda name: names.get(name, name.replace("_", " ").capitalize()))
    with charts.chart("Profit so far, as a fraction of the starting equity", height=2.6) as chart:
        (axes,) = chart.axes
        net, paid = equity / equity.iloc[0] - 1, result.costs.sum(axis=1).cumsum() / equity.iloc[0]
        charts.line(axes, net + paid, color=charts.GAIN, label="before costs")
        charts.line(axes, -paid, color=charts.LOSS, label="costs")
        charts.line(axes, net, color=charts.AGENT, label="after costs")
        charts.as_percent(axes)
        charts.legend(axes)
    listing = page.table(table, {"Money": page.money, table.columns[1]: percent})
    return page.section("Costs", chart.html, listing, tear_sheet.other_costs(result))


def _by_exposure(result: BacktestRecord) -> list[str]:
    return list(result.exposures.abs().sum().sort_values(ascending=False, kind="stable").index)


def _price_and_position(result: BacktestRecord, asset: str) -> Markup:
    exposure = _exposure(result, asset)
    span = -(-len(exposure) // EXPOSURE_SPANS)
    caption = "The close, over the exposure" + (f" (the mean of each {span:,} bars)" if span > 1 else "")
    with charts.chart(_about(result, asset, caption), rows=2, height=3.4) as chart:
        top, bottom = chart.axes
        charts.line(top, _closes(result, asset), color=charts.INK, linewidth=0.9)
        _sides(bottom, exposure, span)
    return chart.html


def _close_up(result: BacktestRecord) -> Markup:
    """Chart single trades, over the bars up to the last trade of the asset that was held most."""
    fills = result.trades
    asset = next(x for x in _by_exposure(result) if "symbol" not in fills or (fills["symbol"] == x).any())
    fills = fills[fills["symbol"] == asset] if "symbol" in fills else fills
    start = max(result.frame.index.get_loc(fills.index[-1]) - CLOSE_UP_BARS * 9 // 10, 0)
    closes = _closes(result, asset).iloc[start : start + CLOSE_UP_BARS]
    fills = fills.loc[closes.index[0] :]
    with charts.chart(_about(result, asset, "The last trades, each at its price"), rows=2, height=3.4) as chart:
        top, bottom = chart.axes
        charts.line(top, closes, color=charts.MARKET, linewidth=0.9, label="close")
        for side, marker, color, label in [(1, "^", charts.GAIN, "bought"), (-1, "v", charts.LOSS, "sold")]:
            top.plot(fills["price"][side * fills["size"] > 0], marker, color=color, markersize=5, label=label)
        charts.legend(top)
        _sides(bottom, _exposure(result, asset).loc[closes.index], span=1)
    return chart.html


def _sides(axes: Axes, exposure: pd.Series, span: int) -> None:
    """Draw the exposure. Longs and shorts are averaged apart, or an agent that often changes side would look flat."""
    starts = np.arange(0, len(exposure), span)
    times = exposure.index[np.r_[starts, -1]]
    for side, color in [(exposure.clip(lower=0), charts.GAIN), (exposure.clip(upper=0), charts.LOSS)]:
        means = side.groupby(np.arange(len(side)) // span).mean().to_numpy()
        axes.fill_between(times, np.r_[means, means[-1]], step="post", color=color, alpha=0.65, linewidth=0)
    axes.set_ylabel("exposure")
    charts.as_percent(axes)


def _closes(result: BacktestRecord, asset: str) -> pd.Series:
    """Return an asset's closes, with NaN on the bars that it lacks."""
    return result.closes[asset].where(result.opens[asset].notna())


def _exposure(result: BacktestRecord, asset: str) -> pd.Series:
    """Return an asset's exposure, with 0 at ruin, where the tiny equity would make it dwarf the rest of the chart."""
    return result.exposures[asset].mask(result.frame.index == result.ruined_at).fillna(0)


def _about(result: BacktestRecord, asset: str, caption: str) -> str:
    return f"{asset}. {caption}" if "symbol" in result.trades else caption
