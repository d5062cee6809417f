"""Formats results as text, for a terminal or a page, and for JSON."""

import math
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from btprep.errors import counted, quoted
from btprep.evaluation.record import BacktestRecord, targets_of
from btprep.market.parts import CLASS

ALWAYS_NAMED = "fee", "slippage", "spread"  # every real trade pays these, so a reader should know when one is 0
FRACTIONS = "fee", "maker_fee", "slippage", "interest", "margin_rate", "cash_rate", "funding"  # shown as percentages
UNDEFINED = "n/a"
FAR_DRIFT = 0.15  # of equity
ROUNDING_ERROR = 1e-10  # a smaller fraction is rounding error
MAX_NAMED = 5  # assets, in one sentence


def percent(fraction: float, sign: str = "+") -> str:
    """Format a fraction as a percentage: 0.05 is "+5.00%". Larger figures have fewer decimals."""
    if math.isnan(fraction):
        return UNDEFINED
    if (size := abs(fraction)) < ROUNDING_ERROR:
        return "0%"
    if size < 1e-4:
        return f"{100 * fraction:{sign}.{-math.floor(math.log10(100 * size))}f}%"
    style = ".2f" if size < 0.1 else ".1f" if size < 10 else ",.0f" if size < 1e5 else ".1e"
    return f"{100 * fraction:{sign}{style}}%"


def number(x: float) -> str:
    """Format a number, with fewer decimals the larger it is."""
    if math.isnan(x):
        return UNDEFINED
    size = abs(x)
    return format(x, ".2g" if size < 0.01 else ".2f" if size < 100 else ",.0f" if size < 1e12 else ".1e")


def time_format(*times: pd.DatetimeIndex) -> Callable[[pd.Timestamp], str]:
    """Return a formatter for ISO 8601 times. It gives the date alone if all these times are at midnight."""
    daily = all(x.is_normalized for x in times)
    return lambda time: (time.date() if daily else time).isoformat()


STRATEGIES = {"agent": "agent", "flat": "flat", "buy_and_hold": "buy and hold", "random_timing": "random timing"}
STATISTICS: dict[str, tuple[str, Callable[[float], str]]] = {
    "total_return": ("return", percent),
    "annual_return": ("annual return", lambda x: "over 10,000%" if x > 100 else percent(x)),
    "volatility": ("annual volatility", partial(percent, sign="")),
    "sharpe": ("Sharpe ratio", number),
    "sortino": ("Sortino ratio", number),
    "max_drawdown": ("largest drawdown", percent),
    "turnover": ("annual turnover", number),
    "exposure": ("mean exposure", partial(percent, sign="")),
    "net_exposure": ("mean net exposure", percent),
    "break_even_fee": ("break-even fee", lambda fee: UNDEFINED if math.isnan(fee) else f"{100 * fee:.3g}%"),
    "alpha": ("annual alpha", percent),
    "beta": ("beta", number),
    "tracking_error": ("tracking error", partial(percent, sign="")),
    "information_ratio": ("information ratio", number),
    "correlation": ("correlation with agent", number),
    "lead": ("agent's lead", percent),
    "lead_low": ("95% interval from", percent),
    "lead_high": ("95% interval to", percent),
}


def in_words(statistics: pd.DataFrame) -> pd.DataFrame:
    """Format a table of statistics as text, with readable labels."""
    rows = {STATISTICS[name][0]: row.map(STATISTICS[name][1]) for name, row in statistics.iterrows()}
    return pd.DataFrame(rows).T.rename(columns=STRATEGIES)


def costs_in_words(costs: Mapping[str, Any], defaults: Collection[str]) -> str:
    """Name the costs in a sentence, such as "Costs: fee 0.1%; by default, slippage 0 and spread 0."."""

    def named(names: list[str]) -> str:
        return join_words([_cost_in_words(name, costs[name]) for name in names])

    chosen, assumed = [x for x in costs if x not in defaults], [x for x in ALWAYS_NAMED if x in defaults]
    if not chosen:
        return f"Costs, all by default: {named(assumed)}."
    return f"Costs: {named(chosen)}{f'; by default, {named(assumed)}' if assumed else ''}."


def _cost_in_words(name: str, value: Any) -> str:
    match value:
        case int() | float():
            return f"{name} {100 * value:.6g}%" if value and name in FRACTIONS else f"{name} {value:.6g}"
        case {"name": str(column)}:
            return f"{name} from the column {quoted(column)}"
        case dict():
            return f"{name} by symbol"
        case list():
            return ", ".join(part[CLASS] for part in value)
    return f"{name} {quoted(value)}"


def join_words(words: Sequence[str], limit: int = sys.maxsize) -> str:
    """Join words as in "a, b and c", or past the `limit` as in "a, b and 7 more"."""
    shown = [*words[:limit], f"{len(words) - limit:,} more"] if len(words) > limit else words
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))


def with_commas(words: Sequence[str], limit: int) -> str:
    """List words as in "a, b, c", or past the `limit` as in "a, b and 7 more"."""
    return join_words(words, limit) if len(words) > limit else ", ".join(words)


def extent(results: Mapping[str, BacktestRecord]) -> str:
    """Describe how many bars were tested, and over which period."""
    times = [result.frame.index for result in results.values()]
    count = counted(sum(map(len, times)), "bar") + (f" of {len(times):,} instruments" if len(times) > 1 else "")
    written = time_format(*times)
    return f"{count}, {written(min(x[0] for x in times))} to {written(max(x[-1] for x in times))}"


def events(results: Mapping[str, BacktestRecord]) -> Iterator[str]:
    """Yield a sentence for each event that overrode the agent, such as a halt, a cap or a delisting."""
    for symbol, result in results.items():
        about, written = f"{symbol}: " if symbol else "", time_format(result.frame.index)
        yield from (about + text for text in (*_halts(result), *_limits(result), *_drift(result), *_delistings(result)))
        if len(result.carried):
            yield (
                f"{about}A position was carried past the trading hours {counted(len(result.carried), 'time')}, for "
                f"want of a bar to leave on, first after {written(result.carried[0])}."
            )
        if not len(result.trades) and targets_of(result).iloc[:-1].any(axis=None):
            yield f"{about}Positions were asked for, but no order filled. Look at lot, band, tradable and limit_offset."
        if len(result.unfilled):
            placed = len(result.unfilled) + (result.trades["order"] == "limit").sum()
            yield f"{about}Of {counted(placed, 'limit order')}, {len(result.unfilled):,} lapsed unfilled."
        if len(result.ambiguous):
            yield (
                f"{about}{counted(len(result.ambiguous), 'bar')} reached both a stop and the take-profit. The stop was "
                "taken to come first. Shorter bars would tell."
            )
        stale = list(result.opens.columns[result.opens.iloc[-1].isna() & (result.exposures.iloc[-1] != 0)])
        for last, assets in pd.Index(stale).groupby([result.opens[x].last_valid_index() for x in stale]).items():
            has, them = ("has", "it") if len(assets) == 1 else ("have", "each")
            yield (
                f"{join_words(list(assets), MAX_NAMED)} {has} no bar after {written(last)}, so the position in {them} "
                "stands at that last close."
            )


def _halts(result: BacktestRecord) -> Iterator[str]:
    written, orders = time_format(result.frame.index), result.trades.get("order")
    if orders is not None and (orders == "liquidation").any():
        yield f"Equity fell to the margin at {written(result.halted_at)}, so all was closed, for good."
    elif result.ruined_at:
        yield f"The account was ruined at {written(result.ruined_at)}, and stayed flat from then on."
    elif result.halted_at:
        yield f"A limit on drawdown or profit ended trading at {written(result.halted_at)}."


def _drift(result: BacktestRecord) -> Iterator[str]:
    """Yield a sentence if holdings drifted far from weights that did not change."""
    market = result.market
    if not market.weighted or market.rebalance or market.band or market.target_volatility or len(result.frame) < 2:
        return
    asked, held = targets_of(result).to_numpy()[:-1], result.exposures.to_numpy()[1:]
    gaps = np.where(asked * held > 0, abs(held - asked), 0)
    if gaps.max() > FAR_DRIFT * market.leverage:
        at = row, asset = np.unravel_index(gaps.argmax(), gaps.shape)
        yield (
            f"By {time_format(result.frame.index)(result.frame.index[row + 1])}, {result.exposures.columns[asset]} "
            f"drifted to {percent(held[at], sign='')} of equity, where {percent(asked[at], sign='')} was asked. A "
            "weight that has not changed orders nothing, so set rebalance to trade back to it."
        )


def _limits(result: BacktestRecord) -> Iterator[str]:
    """Yield a sentence for each cap or scaling, with how often it changed what the strategy asked for."""
    market = result.market
    divided = "Positions were divided among the assets"
    changes = {
        "positions": f"Positions beyond the market's, {list(market.positions)}, were cut back",
        "allocation": "Weights were scaled down to fit the equity" if market.weighted else divided,
        "target_volatility": "The account was held below its volatility target, to keep its leverage within reason,",
    }
    advice = {
        "positions": " A position of 1 is fully long, so turn an indicator into one with sign, clip or a comparison.",
        "allocation": ' To hold them just as given, set allocation = "weights".',
    }
    for name, count in result.limited.items():
        change = changes.get(name, f"{name} changed what the strategy asked for")
        yield f"{change} on {count:,} of {counted(len(result.frame), 'bar')}.{advice.get(name, '')}"


def _delistings(result: BacktestRecord) -> Iterator[str]:
    """Yield a sentence that names the delisted assets, starting with those that were held."""
    if not len(left := result.delistings):
        return
    written, told = time_format(result.frame.index), []
    for time, row in left.sort_values("units", key=lambda units: units == 0, kind="stable").iterrows():
        price = f"{percent(row['return'])} from its last close" if row["return"] else "its last close"
        fate = f"closed at {price}" if row["units"] else "not held"
        told.append(f"{row['symbol'] if result.market.one_account else 'the asset'} at {written(time)} ({fate})")
    yield f"Delisted: {join_words(told, MAX_NAMED)}."


def strict(x: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None throughout a nested value."""
    if isinstance(x, dict):
        return {key: strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(strict, x))
    return None if isinstance(x, float) and not math.isfinite(x) else x
