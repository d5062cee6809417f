"""A result's statistics, net of costs, beside those of three baselines and against any benchmark."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from btprep.data.bars import as_bars
from btprep.data.calendar import bar_size, in_words, years_spanned
from btprep.errors import ConfigError, DataError, counted
from btprep.evaluation.breakdown import (
    Breakdown,
    break_down,
    cash_growth,
    fraction_of,
    growth_of,
    random_timings,
    returns_of,
    risk_free_returns,
    units_bought_and_held,
)
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.wording import ROUNDING_ERROR

Figures = dict[str, float]
Prices: TypeAlias = pd.Series | pd.DataFrame | BacktestRecord

MIN_COMMON_BARS = 3  # which give the two returns that a slope needs
SHORTEST_YEARS = 28 / 365.25  # a shorter test gets no annual return, which would compound to nonsense
MAX_MISSING = 0.1  # fraction of the backtest's bars. Another exchange's holidays come to less.


class Benchmark:
    """Prices to judge a backtest against, on the bars that both have.

    Attributes:
        prices: the benchmark's prices on those bars.
    """

    def __init__(self, given: Prices, result: BacktestRecord) -> None:
        self._times = result.frame.index
        prices = _comparable(_as_prices(given), self._times).reindex(self._times)
        self._common, self.prices = prices.notna().to_numpy(), prices.dropna()
        if len(self.prices) < MIN_COMMON_BARS:
            first, last = (time.isoformat() for time in self._times[[0, -1]])
            raise DataError(
                f"The benchmark has a price at {len(self.prices)} of the backtest's times, which run from {first} to "
                f"{last}. Give prices for that period, stamped with the start of each bar as these are."
            )
        self._years = years_spanned(self.prices.index)
        self._risk_free = returns_of(cash_growth(result)[self._common])
        self._returns = returns_of(self.prices.to_numpy()) - self._risk_free

    def figures(self, equity: np.ndarray) -> dict[str, float]:
        """Compare an equity curve on the backtest's times with the benchmark. All but `beta` are annualised."""
        ours, theirs = returns_of(equity[self._common]) - self._risk_free, self._returns
        slope, active, per_year = beta(ours, theirs), ours - theirs, len(ours) / self._years
        tracking_error = np.sqrt(per_year) * active.std(ddof=1)
        return {
            "alpha": per_year * (ours - slope * theirs).mean() if self._years >= SHORTEST_YEARS else np.nan,
            "beta": slope,
            "tracking_error": tracking_error,
            "information_ratio": per_year * active.mean() / tracking_error if tracking_error > 1e-12 else np.nan,
        }

    def remarks(self) -> Iterator[str]:
        """Yield a remark if the benchmark lacks many of the backtest's bars."""
        if 1 - self._common.mean() > MAX_MISSING:
            yield (
                f"The benchmark has {len(self.prices):,} of the backtest's {counted(len(self._times), 'bar')}. Alpha, "
                "beta and tracking are from the returns between those."
            )


def beta(returns: np.ndarray, market: np.ndarray) -> float:
    """Return the slope of some returns on the market's."""
    return np.cov(returns, market)[0, 1] / market.var(ddof=1) if len(market) > 1 and market.std() else np.nan


def _as_prices(given: object) -> pd.Series:
    if isinstance(given, BacktestRecord):
        return given.frame["equity"]
    if isinstance(given, pd.DataFrame) and given.shape[1] > 1:
        return as_bars(given)["close"]
    if not isinstance(given, pd.Series | pd.DataFrame) or not isinstance(given.index, pd.DatetimeIndex):
        raise ConfigError(
            f"benchmark must be a Series of prices by time, a DataFrame of bars or a Result, not {given!r:.200}."
        )
    prices = given.iloc[:, 0] if isinstance(given, pd.DataFrame) else given
    prices = pd.to_numeric(prices.dropna(), errors="coerce").astype(float).sort_index()
    if (unusable := ~(np.isfinite(prices) & (prices > 0))).any():
        raise DataError(
            f"The benchmark is {prices[unusable].iloc[0]:g} at {unusable.idxmax().isoformat()}, but must be a positive "
            "price. If these are returns, pass (1 + returns).cumprod()."
        )
    if prices.index.has_duplicates:
        twice = prices.index[prices.index.duplicated()][0]
        raise DataError(f"The benchmark has two prices at {twice.isoformat()}. Give each time once.")
    return prices


def _comparable(prices: pd.Series, times: pd.DatetimeIndex) -> pd.Series:
    """Convert the prices to the zone of `times`. Refuse another bar size, whose closes would not line up."""
    if min(len(prices), len(times)) < MIN_COMMON_BARS:
        return prices[:0].set_axis(times[:0])
    theirs, ours = (bar_size(pd.DataFrame(index=x)) for x in (prices.index, times))
    if theirs != ours:
        raise DataError(
            f"The benchmark has bars of {in_words(theirs)}, but the backtest's are of {in_words(ours)}. "
            "Resample one to the other's size."
        )
    if prices.index.tz and times.tz:
        return prices.tz_convert(times.tz)
    if (prices.index.tz or times.tz) and ours < pd.Timedelta(days=1):
        which = "backtest" if times.tz else "benchmark"
        raise DataError(f"Only the {which}'s times have a zone. Give the other's theirs with tz_localize.")
    return prices.tz_localize(None).tz_localize(times.tz, nonexistent="shift_forward")  # days match by their local date


def statistics(
    result: BacktestRecord, others: Mapping[str, BacktestRecord], benchmark: Benchmark | None
) -> pd.DataFrame:
    """Return a row for each statistic and a column for each strategy. Random timing's are medians over its draws.

    The `others` must have been traded on the same bars.
    """
    frame, bars = result.frame, break_down(result)
    years, risk_free, cash = years_spanned(frame.index), bars.risk_free, cash_growth(result)

    def figures(equity: np.ndarray, activity: Figures) -> Figures:
        return performance(equity, years, risk_free) | activity | (benchmark.figures(equity) if benchmark else {})

    def of_strategy(equity: np.ndarray, bars: Breakdown) -> Figures:
        exposures = {"exposure": _mean(bars.exposure), "net_exposure": _mean(bars.net_exposure)}
        fee = break_even_fee(equity / cash, bars)
        return figures(equity, {"turnover": bars.traded.sum() / years, **exposures, "break_even_fee": fee})

    draws = pd.DataFrame(of_strategy(growth_of(draw), draw) for draw in random_timings(bars))
    columns = {
        "agent": of_strategy(frame["equity"].to_numpy(), bars),
        "flat": figures(cash, {"turnover": 0, "exposure": 0, "net_exposure": 0}),
        "buy_and_hold": figures(frame["buy_and_hold"].to_numpy(), _buy_and_hold_activity(result, years)),
        "random_timing": draws.quantile(0.5, interpolation="lower").to_dict(),
        **{name: of_strategy(other.frame["equity"].to_numpy(), break_down(other)) for name, other in others.items()},
    }
    table = pd.DataFrame(columns, list(columns["agent"]))
    table.loc["break_even_fee"] = table.loc["break_even_fee"].where(lambda fee: fee >= 0)
    return table


def total_return(equity: pd.Series) -> float:
    """Return the growth from the first bar to the last. 0.05 is 5%."""
    return float(equity.iloc[-1] / equity.iloc[0] - 1)


def profit(result: BacktestRecord) -> pd.Series:
    """Return the `gross` profit, what each cost took from it, and the `net` profit, in money."""
    net, paid = result.frame["equity"].iloc[-1] - result.frame["equity"].iloc[0], result.costs.sum()
    return pd.Series({"gross": net + paid.sum(), **(0 - paid), "net": net}, name="profit")


def performance(equity: np.ndarray, years: float, risk_free: np.ndarray) -> Figures:
    """Return the figures of an equity curve that spans `years`, which says how many bars make a year.

    The ratios are of the returns beyond `risk_free`, which is what cash earned on each bar.
    """
    returns, growth = returns_of(equity), equity[-1] / equity[0]
    annual, excess = np.sqrt(len(returns) / years), excess_returns(equity, risk_free)
    spread, excess_spread = (x.std(ddof=1) if len(x) > 1 else np.nan for x in (returns, excess))
    downside = np.sqrt(_mean(np.minimum(excess, 0) ** 2))
    with np.errstate(over="ignore"):
        annual_return = np.power(max(growth, 0), 1 / years) - 1 if years >= SHORTEST_YEARS else np.nan
    return {
        "total_return": growth - 1,
        "annual_return": annual_return,
        "volatility": annual * spread,
        "sharpe": annual * _mean(excess) / (excess_spread or np.nan),
        "sortino": annual * _mean(excess) / (downside or np.nan),
        "max_drawdown": drawdown(equity).min(),
    }


def excess_returns(equity: np.ndarray, risk_free: np.ndarray) -> np.ndarray:
    """Return each bar's return beyond that of cash. It is exactly 0 while the account has only cash, or nothing."""
    excess = returns_of(equity) - risk_free
    return np.where((abs(excess) > ROUNDING_ERROR) & (equity[:-1] > 0), excess, 0)


def sharpe_ratio(results: Iterable[BacktestRecord]) -> float:
    """Return the mean net Sharpe ratio of some accounts. An account whose equity never changes counts as 0."""
    each = [
        performance(x.frame["equity"].to_numpy(), years_spanned(x.frame.index), risk_free_returns(x))["sharpe"]
        for x in results
    ]
    return float(np.nan_to_num(each).mean())


def pooled_figures(results: Mapping[str, BacktestRecord]) -> dict[str, Any]:
    """Return the mean return and Sharpe ratio of some accounts, and their total number of trades."""
    each = results.values()

    def mean_return(column: str) -> float:
        return float(np.mean([total_return(x.frame[column]) for x in each]))

    returns = {"total_return": mean_return("equity"), "buy_and_hold_return": mean_return("buy_and_hold")}
    return returns | {"sharpe": sharpe_ratio(each), "trades": sum(len(x.trades) for x in each)}


def drawdown(equity: np.ndarray) -> np.ndarray:
    """Return the fall from the highest equity so far: -0.2 is 20% below it."""
    return equity / np.maximum.accumulate(equity) - 1


def break_even_fee(equity: np.ndarray, bars: Breakdown) -> float:
    """Return the fee at which the same decisions would make no profit. It is negative if they lose with no fee.

    Positions are sized from the equity when they change, so equity compounds from one trade to the next. This solves
    prod(gross - fee * traded) = 1 over those spans, by Newton's method.
    """
    starts = np.flatnonzero(bars.traded)
    if not len(starts):
        return np.nan
    if equity.min() <= 0:
        return -np.inf
    equities, traded = equity[np.r_[0, starts[1:], -1]], bars.traded[starts]
    gross = equities[1:] / equities[:-1] + bars.fees[starts]
    fee, ruinous = 0.0, np.min(gross / traded)
    for _ in range(100):
        left = gross - fee * traded
        step = min(np.log(left).sum() / np.sum(traded / left), (ruinous - fee) / 2)
        fee += step
        if fee < 0 or abs(step) <= 1e-6 * fee:
            break
    return fee


def _buy_and_hold_activity(result: BacktestRecord, years: float) -> Figures:
    """Return buy-and-hold's turnover and exposure, measured like the agent's. Cash is idle until an asset lists."""
    equity, closes = result.frame["buy_and_hold"].to_numpy(), result.closes.to_numpy()
    values, opened = _unit_values(result), result.opens.to_numpy() / closes
    joins = np.isnan(opened).all(axis=1)  # a stitched result has no open where a part begins, and there it buys afresh
    present = np.isfinite(np.where(joins[:, None], closes, opened))
    parts = list(pairwise([0, *np.flatnonzero(joins[1:]) + 1, len(equity)]))
    units = np.concatenate([units_bought_and_held(equity[a], values[a:b], present[a:b]) for a, b in parts])
    traded = np.nansum(np.diff(units, axis=0) * (opened * values)[1:], axis=1)
    for time, symbol in result.delistings.get("symbol", {}).items():
        row, asset = result.frame.index.get_loc(time), result.closes.columns.get_loc(symbol)
        traded[row - 1] += np.nan_to_num(units[row, asset] * values[row, asset])
        units[row + 1 : next(stop for _, stop in parts if row < stop), asset] = 0
    exposure = _mean(fraction_of(np.nansum(units[1:] * values[:-1], axis=1), equity[:-1]))
    return {"turnover": fraction_of(traded, equity[:-1]).sum() / years, "exposure": exposure, "net_exposure": exposure}


def _unit_values(result: BacktestRecord) -> np.ndarray:
    """Return the value in money, [N + 1, A], of one contract, or of a stock's unit with its splits and dividends."""
    closes = result.closes.to_numpy()
    if result.futures:
        closes = np.where(result.closes.columns.isin(result.futures), result.traded_closes, closes)
    return closes * result.point_values.to_numpy() if len(result.point_values) else closes


def _mean(x: np.ndarray) -> float:
    return x.mean() if len(x) else np.nan
