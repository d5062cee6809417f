"""The parts of a report that show what the agent did, and what that cost."""

import numpy as np
import pandas as pd
from markupsafe import Markup
from matplotlib.axes import Axes

from btprep.data.report import counted
from btprep.evaluation import Result
from btprep.evaluation.wording import number, percent, time_format
from btprep.reports import charts, page

MOST_ASSETS, CLOSE_UP_BARS, LISTED_TRADES = 6, 150, 50
EXPOSURE_SPANS = 300


def prices(result: Result) -> Markup:
    assets = _by_exposure(result)
    parts = [_price_and_position(result, asset) for asset in assets[:MOST_ASSETS]]
    if len(assets) > MOST_ASSETS:
        parts.append(page.note(f"These are the {MOST_ASSETS} of {len(assets):,} assets that the agent held most."))
    return page.section("Price and position", *parts)


def trades(result: Result) -> Markup:
    fills = result.trades
    if not len(fills):
        return page.section("Trades", page.note("The agent never traded."))
    facts = {
        "Trades": f"{len(fills):,}",
        "Purchases": f"{(fills['size'] > 0).sum():,}",
        "Sales": f"{(fills['size'] < 0).sum():,}",
        "Bars for each trade": number(len(result.frame) / len(fills)),
    }
    listed = fills.tail(LISTED_TRADES).rename(time_format(result.frame.index)).rename_axis("time")
    formats = {"size": "{:+,.6g}".format, "price": "{:,.8g}".format, "fee": page.money}
    listing = page.details(f"A table of the last {counted(len(listed), 'trade')}", page.table(listed, formats))
    return page.section("Trades", page.facts(facts), _close_up(result), listing)


def costs(result: Result) -> Markup:
    equity, amounts = result.frame["equity"], result.profit
    amounts = amounts[(amounts != 0) | amounts.index.isin(["gross", "fee", "net"])]
    names = {"gross": "Profit before costs", "fee": "Fees", "net": "Profit after costs"}
    table = pd.DataFrame({"Money": amounts, "Of the starting equity": amounts / equity.iloc[0]})
    table = table.rename(lambda name: names.get(name, name.capitalize()))
    with charts.chart("Profit so far, as a share of the starting equity", height=2.6) as chart:
        (axes,) = chart.axes
        net, paid = equity / equity.iloc[0] - 1, result.costs.sum(axis=1).cumsum() / equity.iloc[0]
        charts.line(axes, net + paid, color=charts.GAIN, label="before costs")
        charts.line(axes, -paid, color=charts.LOSS, label="costs")
        charts.line(axes, net, color=charts.AGENT, label="after costs")
        charts.as_percent(axes)
        charts.legend(axes)
    return page.section("Costs", chart.html, page.table(table, {"Money": page.money, table.columns[1]: percent}))


def _by_exposure(result: Result) -> list[str]:
    return list(result.exposures.abs().sum().sort_values(ascending=False, kind="stable").index)


def _price_and_position(result: Result, asset: str) -> Markup:
    exposure = _exposure(result, asset)
    span = -(-len(exposure) // EXPOSURE_SPANS)
    caption = "The close, over the exposure" + (f" (the mean of each {span:,} bars)" if span > 1 else "")
    with charts.chart(_about(result, asset, caption), rows=2, height=3.4) as chart:
        top, bottom = chart.axes
        charts.line(top, _closes(result, asset), color=charts.INK, linewidth=0.9)
        _sides(bottom, exposure, span)
    return chart.html


def _close_up(result: Result) -> Markup:
    """Near enough to see single trades: the bars up to the last trade of the asset that was held most."""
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
    """Longs and shorts are averaged apart, so that an agent that keeps changing sides does not look flat."""
    starts = np.arange(0, len(exposure), span)
    times = exposure.index[np.r_[starts, -1]]
    for side, color in [(exposure.clip(lower=0), charts.GAIN), (exposure.clip(upper=0), charts.LOSS)]:
        means = side.groupby(np.arange(len(side)) // span).mean().to_numpy()
        axes.fill_between(times, np.r_[means, means[-1]], step="post", color=color, alpha=0.65, linewidth=0)
    axes.set_ylabel("exposure")
    charts.as_percent(axes)


def _closes(result: Result, asset: str) -> pd.Series:
    """On the bars that the asset has."""
    return result.closes[asset].where(result.opens[asset].notna())


def _exposure(result: Result, asset: str) -> pd.Series:
    """As a share of next to nothing, it would dwarf the rest of the chart."""
    return result.exposures[asset].mask(result.frame.index == result.ruined_at).fillna(0)


def _about(result: Result, asset: str, caption: str) -> str:
    return f"{asset}. {caption}" if "symbol" in result.trades else caption
