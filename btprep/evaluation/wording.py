"""Results as people read them, in a terminal or on a page, and as JSON does."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from btprep.errors import counted, quoted
from btprep.evaluation.record import BacktestRecord
from btprep.market import Market

ALWAYS_NAMED = "fee", "slippage", "spread"  # every real trade pays these, so a reader should know when one is 0
FRACTIONS = "fee", "maker_fee", "slippage", "interest", "funding", "cash_rate"  # which read best as percentages
UNDEFINED = "n/a"
ROUNDING_ERROR = 1e-10  # a smaller fraction is what floating point leaves of 0
WILD_POSITION = 10  # a position beyond this, and beyond the market's own, is likelier a raw indicator than a choice


def percent(share: float, sign: str = "+") -> str:
    """0.05 is "+5.00%". Larger figures have fewer decimals."""
    if math.isnan(share):
        return UNDEFINED
    if (size := abs(share)) < ROUNDING_ERROR:
        return "0%"
    if size < 1e-4:
        return f"{100 * share:{sign}.{-math.floor(math.log10(100 * size))}f}%"
    style = ".2f" if size < 0.1 else ".1f" if size < 10 else ",.0f" if size < 1e5 else ".1e"
    return f"{100 * share:{sign}{style}}%"


def number(x: float) -> str:
    """With no more decimals than its size deserves."""
    if math.isnan(x):
        return UNDEFINED
    size = abs(x)
    return format(x, ".2g" if size < 0.01 else ".2f" if size < 100 else ",.0f" if size < 1e12 else ".1e")


def time_format(*times: pd.DatetimeIndex) -> Callable[[pd.Timestamp], str]:
    """ISO 8601, and the date alone where all these times are at midnight, as those of daily bars are."""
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
    """The table as text, with labels for people."""
    rows = {STATISTICS[name][0]: row.map(STATISTICS[name][1]) for name, row in statistics.iterrows()}
    return pd.DataFrame(rows).T.rename(columns=STRATEGIES)


def costs_of(market: Market) -> dict[str, Any]:
    """Return the market's settings that say what trading costs, as JSON has them."""
    return market.cost_settings


def costs_in_words(costs: Mapping[str, Any], defaults: Collection[str]) -> str:
    """Name the costs in a sentence, such as "Costs: fee 0.1%; by default, slippage 0 and spread 0."."""

    def named(names: list[str]) -> str:
        return in_a_row([f"{name} {_cost_in_words(name, costs[name])}" for name in names])

    chosen, assumed = [x for x in costs if x not in defaults], [x for x in ALWAYS_NAMED if x in defaults]
    if not chosen:
        return f"Costs, all by default: {named(assumed)}."
    return f"Costs: {named(chosen)}{f'; by default, {named(assumed)}' if assumed else ''}."


def _cost_in_words(name: str, value: Any) -> str:
    match value:
        case int() | float():
            return f"{100 * value:.6g}%" if value and name in FRACTIONS else f"{value:.6g}"
        case {"name": str(column)}:
            return f"from the column {quoted(column)}"
        case dict():
            return "by symbol"
    return quoted(value)


def in_a_row(words: Sequence[str]) -> str:
    """Join words as in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def extent(results: Mapping[str, BacktestRecord]) -> str:
    """How many bars were tested, and when."""
    times = [result.frame.index for result in results.values()]
    count = counted(sum(map(len, times)), "bar") + (f" of {len(times):,} instruments" if len(times) > 1 else "")
    written = time_format(*times)
    return f"{count}, {written(min(x[0] for x in times))} to {written(max(x[-1] for x in times))}"


def events(results: Mapping[str, BacktestRecord]) -> Iterator[str]:
    """A sentence for each thing that took trading out of the agent's hands."""
    for symbol, result in results.items():
        about, written = f"{symbol}: " if symbol else "", time_format(result.frame.index)
        if result.ruined_at:
            yield f"{about}The account was ruined at {written(result.ruined_at)}, and stayed flat from then on."
            if (largest := result.frame.filter(regex="^target").abs().max(axis=None)) > _widest_target(result.market):
                yield (
                    f"{about}It asked for up to {largest:,.0f} times its equity. A position of 1 is fully long, so "
                    "turn an indicator into one with sign, clip or a comparison."
                )
        elif result.halted_at:
            yield f"{about}A limit on drawdown or profit ended trading at {written(result.halted_at)}."
        if len(result.carried):
            yield (
                f"{about}A position was carried past the trading hours {counted(len(result.carried), 'time')}, for "
                f"want of a bar to leave on, first after {written(result.carried[0])}."
            )
        if not len(result.trades) and result.frame.filter(regex="^target").iloc[:-1].any(axis=None):
            yield f"{about}Positions were asked for, but no order filled. Look at lot, band, tradable and limit_offset."
        if len(result.unfilled):
            placed = len(result.unfilled) + (result.trades["order"] == "limit").sum()
            yield f"{about}Of {counted(placed, 'limit order')}, {len(result.unfilled):,} lapsed unfilled."
        if len(result.ambiguous):
            yield (
                f"{about}{counted(len(result.ambiguous), 'bar')} reached both a stop and the take-profit. The stop was "
                "taken to come first. Shorter bars would tell."
            )
        for asset in result.opens.columns[result.opens.iloc[-1].isna() & (result.exposures.iloc[-1] != 0)]:
            last = result.opens[asset].last_valid_index()
            yield f"{asset} has no bar after {written(last)}, so the position in it stands at that last close."


def _widest_target(market: Market) -> float:
    """The largest share of equity that a strategy is likely to mean in this market."""
    sizing = (market.max_scale or math.inf) if market.target_volatility else 1
    return max(WILD_POSITION, *map(abs, market.positions)) * market.leverage * sizing


def strict(x: Any) -> Any:
    """With None in place of NaN and infinity, which JSON lacks."""
    if isinstance(x, dict):
        return {key: strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return list(map(strict, x))
    return None if isinstance(x, float) and not math.isfinite(x) else x
