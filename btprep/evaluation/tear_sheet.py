"""The tables of a tear sheet: returns by month, the worst drawdowns, rolling figures, other costs, and each side."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from btprep.data.calendar import years_spanned
from btprep.evaluation.breakdown import break_down, fraction_of, growth_of, returns_of, risk_free_returns
from btprep.evaluation.record import BacktestRecord
from btprep.evaluation.statistics import drawdown, excess_returns, performance

SHORTEST_WINDOW = 20  # bars
LISTED_DRAWDOWNS = 5


def monthly_returns(equity: pd.Series) -> pd.DataFrame:
    """Return a row for each year, with columns for the months 1 to 12 and the "year". An empty month is NaN."""
    growth, times = pd.Series(1 + returns_of(equity.to_numpy())), equity.index[1:]
    months = growth.groupby([times.year, times.month]).prod().unstack().reindex(columns=range(1, 13))
    return (months.assign(year=months.prod(axis=1)) - 1).rename_axis(index=None, columns=None)


def worst_drawdowns(equity: pd.Series) -> pd.DataFrame:
    """Return the deepest drawdowns, with their `depth`, `peak`, `trough`, `recovery` (NaT if none) and `bars`."""
    falls, times = pd.Series(drawdown(equity.to_numpy())), equity.index
    peaks = pd.Series(np.where(falls < 0, 0, falls.index)).cummax()
    each = falls[falls < 0].groupby(peaks).agg(["min", "idxmin", "size"]).nsmallest(LISTED_DRAWDOWNS, "min")
    ends = (each.index + each["size"] + 1).to_numpy(int)
    last = np.minimum(ends, len(times) - 1)
    dates = {"peak": times[each.index], "trough": times[each["idxmin"].to_numpy(int)]}
    dates["recovery"] = times.take(last).where(ends < len(times))
    return pd.DataFrame({"depth": each["min"].to_numpy(), **dates, "bars": last - each.index})


def rolling_window(times: pd.DatetimeIndex) -> int:
    """Return the window for rolling figures: half a year of bars, or a fifth of the test if that is less."""
    return max(int(np.fmin(len(times) / years_spanned(times) / 2, len(times) / 5)), SHORTEST_WINDOW)


def rolling_figures(result: BacktestRecord, window: int) -> pd.DataFrame:
    """Return the annualised `sharpe` ratio and `volatility` of the last `window` bars, at each bar."""
    equity, times = result.frame["equity"].to_numpy(), result.frame.index
    returns = pd.Series(returns_of(equity), times[1:])
    excess = pd.Series(excess_returns(equity, risk_free_returns(result)), times[1:])
    invested = (excess != 0).rolling(window).max() > 0
    sharpe = (excess.rolling(window).mean() / excess.rolling(window).std()).where(invested)
    annual = np.sqrt(len(returns) / years_spanned(times))
    return annual * pd.DataFrame({"sharpe": sharpe, "volatility": returns.rolling(window).std()})


def best_and_worst(by_asset: pd.DataFrame, limit: int) -> pd.DataFrame:
    """Return the assets' profits, best first, without the costs that none paid. Of many, the middle ones are summed."""
    shown = ["net", "gross", *(name for name in by_asset if name not in ("net", "gross") and by_asset[name].any())]
    table = by_asset[shown].sort_values("net", ascending=False)
    if len(table) <= limit + 1:
        return table
    best, middle, worst = table[: limit // 2], table[limit // 2 : -limit // 2], table[-limit // 2 :]
    return pd.concat([best, middle.sum().to_frame(f"({len(middle):,} others)").T, worst])


def at_other_costs(result: BacktestRecord, multiples: Sequence[float]) -> pd.DataFrame:
    """Return the statistics of the same exposures at each multiple of the costs. Rebates are not scaled."""
    bars, years, equity = break_down(result), years_spanned(result.frame.index), result.frame["equity"].to_numpy()
    paid = fraction_of(result.costs.clip(lower=0).to_numpy()[1:].sum(axis=1), equity[:-1])
    curves = (growth_of(bars._replace(costs=bars.costs + (x - 1) * paid)) for x in multiples)
    return pd.DataFrame([performance(curve, years, bars.risk_free) for curve in curves], multiples)


def sides(result: BacktestRecord) -> pd.DataFrame:
    """Return what the `long` and `short` positions earned on each bar, before costs, as a fraction of equity."""
    gains = np.zeros((2, len(result.frame) - 1))
    for piece in break_down(result).pieces:
        gains[0, piece.rows] += np.where(piece.long, piece.weights * piece.moves, 0)
        gains[1, piece.rows] += np.where(piece.long, 0, piece.weights * piece.moves)
    return pd.DataFrame({"long": gains[0], "short": gains[1]}, result.frame.index[1:])


def equal_weighted(result: BacktestRecord) -> np.ndarray:
    """Return the mean return of the assets that have each bar, for the bars after the first."""
    returns = result.closes.pct_change().where(result.opens.notna())
    return returns.mean(axis=1).fillna(0).to_numpy()[1:]
