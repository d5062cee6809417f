"""Aligns a benchmark's prices with a backtest, and measures alpha, beta and tracking error against them."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
import pandas as pd

from btprep.data.bars import as_bars
from btprep.data.calendar import years_spanned
from btprep.data.spacing import bar_size, in_words
from btprep.errors import ConfigError, DataError, counted
from btprep.evaluation.breakdown import cash_growth, returns_of
from btprep.evaluation.record import BacktestRecord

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
