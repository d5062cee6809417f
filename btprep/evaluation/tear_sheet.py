"""The tables of a tear sheet: returns by month, the worst drawdowns, rolling figures, other costs, and each side."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.data.calendar import years_spanned
from btprep.evaluation.breakdown import break_down, fraction_of, growth_of, returns_of, risk_free_returns
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.statistics import drawdown, excess_returns, performance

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


def rolling_figures(result: BacktestRecord, window: int) -> pd.DataFrame:
    """The yearly `sharpe` ratio and `volatility` of the last `window` bars, at each bar."""
    equity, times = result.frame["equity"].to_numpy(), result.frame.index
    returns, excess = (
        pd.Series(x, times[1:]) for x in (returns_of(equity), excess_returns(equity, risk_free_returns(result)))
    )
    sharpe = (excess.rolling(window).mean() / excess.rolling(window).std()).where(
        (excess != 0).rolling(window).max() > 0
    )
    annual = np.sqrt(len(returns) / years_spanned(times))
    return annual * pd.DataFrame({"sharpe": sharpe, "volatility": returns.rolling(window).std()})


def best_and_worst(by_asset: pd.DataFrame, most: int) -> pd.DataFrame:
    """Return the assets' profits, best first, without the costs that none paid. Of many, the middle ones are summed."""
    shown = ["net", "gross", *(name for name in by_asset if name not in ("net", "gross") and by_asset[name].any())]
    table = by_asset[shown].sort_values("net", ascending=False)
    if len(table) <= most + 1:
        return table
    best, middle, worst = table[: most // 2], table[most // 2 : -most // 2], table[-most // 2 :]
    return pd.concat([best, middle.sum().to_frame(f"({len(middle):,} others)").T, worst])


def at_other_costs(result: BacktestRecord, multiples: Sequence[float]) -> pd.DataFrame:
    """The statistics of the same exposures, with a row for each multiple of the costs. Rebates stay as they were."""
    bars, years, equity = break_down(result), years_spanned(result.frame.index), result.frame["equity"].to_numpy()
    paid = fraction_of(result.costs.clip(lower=0).to_numpy()[1:].sum(axis=1), equity[:-1])
    curves = (growth_of(bars._replace(costs=bars.costs + (x - 1) * paid)) for x in multiples)
    return pd.DataFrame([performance(curve, years, bars.risk_free) for curve in curves], multiples)


def sides(result: BacktestRecord) -> pd.DataFrame:
    """What the `long` and the `short` positions earned on each bar, before costs, as a fraction of the equity."""
    gains = np.zeros((2, len(result.frame) - 1))
    for leg in break_down(result).legs:
        gains[0, leg.rows] += np.where(leg.long, leg.weights * leg.moves, 0)
        gains[1, leg.rows] += np.where(leg.long, 0, leg.weights * leg.moves)
    return pd.DataFrame({"long": gains[0], "short": gains[1]}, result.frame.index[1:])


def equal_weighted(result: BacktestRecord) -> np.ndarray:
    """On each bar after the first, the mean return of the assets that have it."""
    returns = result.closes.pct_change().where(result.opens.notna())
    return returns.mean(axis=1).fillna(0).to_numpy()[1:]
