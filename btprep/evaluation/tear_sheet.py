"""The tables of a tear sheet: returns by month, the worst drawdowns, rolling figures, other costs, and each side."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.data.calendar import years_spanned
from btprep.evaluation.breakdown import break_down, growth_of, returns_of, share_of
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.statistics import drawdown, performance

SHORTEST_WINDOW = 20  # bars


def monthly_returns(equity: pd.Series) -> pd.DataFrame:
    """A row for each year, a column for each month from 1 to 12, and one for the whole "year". NaN with no bars."""
    growth, times = pd.Series(1 + returns_of(equity.to_numpy())), equity.index[1:]
    months = growth.groupby([times.year, times.month]).prod().unstack().reindex(columns=range(1, 13))
    return (months.assign(year=months.prod(axis=1)) - 1).rename_axis(index=None, columns=None)


def worst_drawdowns(equity: pd.Series, count: int = 5) -> pd.DataFrame:
    """The deepest falls from a peak: each one's `depth`, `peak`, `trough`, `recovery` (NaT if none) and `bars`."""
    falls, times = pd.Series(drawdown(equity.to_numpy())), equity.index
    peaks = pd.Series(np.where(falls < 0, 0, falls.index)).cummax()
    each = falls[falls < 0].groupby(peaks).agg(["min", "idxmin", "size"]).nsmallest(count, "min")
    ends = (each.index + each["size"] + 1).to_numpy(int)
    dates = {"peak": times[each.index], "trough": times[each["idxmin"].to_numpy(int)]}
    dates["recovery"] = times.take(np.minimum(ends, len(times) - 1)).where(ends < len(times))
    return pd.DataFrame(
        {"depth": each["min"].to_numpy(), **dates, "bars": np.minimum(ends, len(times) - 1) - each.index}
    )


def rolling_window(times: pd.DatetimeIndex) -> int:
    """Half a year of bars, or a fifth of them if that is less."""
    return max(int(np.fmin(len(times) / years_spanned(times) / 2, len(times) / 5)), SHORTEST_WINDOW)


def rolling_figures(equity: pd.Series, window: int) -> pd.DataFrame:
    """The yearly `sharpe` ratio and `volatility` of the last `window` bars, at each bar."""
    returns = pd.Series(returns_of(equity.to_numpy()), equity.index[1:])
    annual, moved = np.sqrt(len(returns) / years_spanned(equity.index)), (returns != 0).rolling(window).max() > 0
    spread = returns.rolling(window).std()
    return annual * pd.DataFrame(
        {"sharpe": (returns.rolling(window).mean() / spread).where(moved), "volatility": spread}
    )


def at_other_costs(result: BacktestRecord, multiples: Sequence[float]) -> pd.DataFrame:
    """The statistics of the same exposures, with a row for each multiple of the costs. Rebates stay as they were."""
    bars, years, equity = break_down(result), years_spanned(result.frame.index), result.frame["equity"].to_numpy()
    paid = share_of(result.costs.clip(lower=0).to_numpy()[1:].sum(axis=1), equity[:-1])
    curves = (growth_of(bars._replace(costs=bars.costs + (x - 1) * paid)) for x in multiples)
    return pd.DataFrame([performance(curve, years) for curve in curves], multiples)


def sides(result: BacktestRecord) -> pd.DataFrame:
    """What the `long` and the `short` positions earned on each bar, before costs, as a share of the equity."""
    gains = np.zeros((2, len(result.frame) - 1))
    for leg in break_down(result).legs:
        gains[0, leg.rows] += np.where(leg.long, leg.weights * leg.moves, 0)
        gains[1, leg.rows] += np.where(leg.long, 0, leg.weights * leg.moves)
    return pd.DataFrame({"long": gains[0], "short": gains[1]}, result.frame.index[1:])


def equal_weighted(result: BacktestRecord) -> np.ndarray:
    """On each bar after the first, the mean return of the assets that have it."""
    returns = result.closes.pct_change().where(result.opens.notna())
    return returns.mean(axis=1).fillna(0).to_numpy()[1:]
