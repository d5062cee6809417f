"""`judge_signal`: how well a number for each asset sorts their later returns, before any rule trades it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from btprep.data.calendar import are_days
from btprep.data.instruments import (
    Bars,
    Instruments,
    Universe,
    all_times,
    as_instruments,
    cross_asset_columns,
    require_comparable,
)
from btprep.errors import ConfigError, DataError, quoted, suggest
from btprep.market.panels import members_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class SignalAnalysis:
    """How well a signal sorts the assets' later returns, as `judge_signal` measured it, before any cost.

    Each table has a column for each horizon, in bars.

    Attributes:
        correlations: at each time, Spearman's correlation across the assets of the signal with the later return, which
            is the rank IC.
        returns: for each quantile, from 1 for the lowest signal: the mean later return, less that of all the assets.
        turnover: for each quantile: the mean fraction of its assets that were not in it a horizon earlier.
        autocorrelation: by horizon: the mean correlation of the signal's ranks with their own a horizon earlier.
    """

    correlations: pd.DataFrame
    returns: pd.DataFrame
    turnover: pd.DataFrame
    autocorrelation: pd.Series

    def table(self) -> pd.DataFrame:
        """Tabulate the main figures. `ic_t` allows for returns that overlap, by Newey and West's method.

        Returns:
            A row for each figure, and a column for each horizon.
        """
        rows = {
            "ic": self.correlations.mean(),
            "ic_std": self.correlations.std(),
            "ic_t": {horizon: _t_statistic(x.dropna().to_numpy(), horizon) for horizon, x in self.correlations.items()},
            "top_return": self.returns.iloc[-1],
            "bottom_return": self.returns.iloc[0],
            "spread": self.returns.iloc[-1] - self.returns.iloc[0],
            "top_turnover": self.turnover.iloc[-1],
            "bottom_turnover": self.turnover.iloc[0],
            "autocorrelation": self.autocorrelation,
        }
        return pd.DataFrame(rows).rename_axis("horizon").T

    def plot(self) -> "Figure":
        """Draw the running sum of the correlations, over the returns and the turnover of each quantile.

        Returns:
            The Matplotlib figure.
        """
        from matplotlib import dates, pyplot, ticker

        figure, axes = pyplot.subplot_mosaic("aa;bc", figsize=(9, 6), layout="constrained")
        width = 0.8 / self.returns.shape[1]
        for place, (horizon, correlations) in enumerate(self.correlations.items()):
            label = f"{horizon} bar{'s' * (horizon > 1)}, mean {correlations.mean():+.3f}"
            axes["a"].plot(correlations.dropna().cumsum(), label=label, color=f"C{place}")
            for name, table in {"b": self.returns, "c": self.turnover}.items():
                axes[name].bar(table.index - 0.4 + (place + 0.5) * width, table[horizon], width, color=f"C{place}")
        axes["a"].set_ylabel("rank correlation, summed")
        axes["a"].xaxis.set_major_formatter(dates.ConciseDateFormatter(axes["a"].xaxis.get_major_locator()))
        axes["a"].legend(title="horizon")
        for name, label in {"b": "later return, less the mean", "c": "turnover"}.items():
            axes[name].set(xlabel="quantile of the signal", ylabel=label, xticks=self.returns.index)
            axes[name].yaxis.set_major_formatter(ticker.PercentFormatter(1))
        for name in "ab":
            axes[name].axhline(0, color="grey", linewidth=0.8)
        return figure

    def __repr__(self) -> str:
        formats = {"ic": "{:+.3f}", "ic_std": "{:.3f}", "ic_t": "{:+.1f}", "autocorrelation": "{:+.2f}"}
        formats |= dict.fromkeys(["top_turnover", "bottom_turnover"], "{:.0%}")
        shown = self.table().apply(lambda row: row.map(formats.get(row.name, "{:+.3%}").format), axis=1)
        return f"The signal in {len(self.returns)} quantiles, before costs:\n{shown.to_string()}"


def judge_signal(
    signal: str | pd.DataFrame,
    bars: Bars,
    *,
    horizons: Sequence[int] = (1, 5, 20),
    quantiles: int = 5,
    universe: str | None = None,
) -> SignalAnalysis:
    """Measure how a signal ranks the assets against their later returns, as Alphalens does.

    A later return is what a backtest would earn: from the open after the signal's bar to the open `horizon` bars on.
    Where that bar is missing, as after a delisting, it runs to the last close. A time counts if it has a signal for as
    many assets as there are quantiles. Equal signals get the same quantile.

    Args:
        signal: a feature expression, or a DataFrame with a column for each symbol, whose values are known at the close
            of the bar whose time they have. NaN leaves an asset out.
        bars: `{symbol: DataFrame}`.
        horizons: how many bars ahead each later return looks.
        quantiles: how many groups the assets are sorted into at each time.
        universe: a column or an expression, as for `Market`. Where it is 0, an asset is left out.

    Returns:
        A `SignalAnalysis`, to print or plot.

    Example:
        print(bp.judge_signal("-returns(close, 5)", bp.synthetic.relative_value(500).bars))
    """
    horizons = _checked_horizons(horizons)
    if not isinstance(quantiles, int | np.integer) or quantiles < 2:
        raise ConfigError(f"quantiles is {quantiles!r}, but must be a whole number, 2 or more. Try 5.")
    instruments = as_instruments(bars)
    if len(instruments) < 2:
        raise DataError("A signal is judged across assets, so it needs several. Pass {symbol: DataFrame}.")
    require_comparable(instruments)
    times = all_times(instruments.values())
    opens, closes = (_wide(instruments, name, times) for name in ("open", "close"))
    values = _values(signal, instruments, times, universe).where(closes.notna())
    if not (enough := values.count(axis=1) >= quantiles).any():
        raise DataError(
            f"{quantiles} quantiles need a signal for that many assets at one time, but the most is "
            f"{values.count(axis=1).max()}. Use fewer quantiles, more assets, or a signal with a shorter warm-up."
        )
    ranks = values.where(enough, axis=0).rank(axis=1)
    groups = np.ceil(((ranks - 1) * quantiles).div(ranks.count(axis=1) - 1, axis=0)).clip(lower=1)
    members = {quantile: groups == quantile for quantile in range(1, quantiles + 1)}
    exits = opens.fillna(closes.ffill())
    later = {horizon: (exits.shift(-1 - horizon) / opens.shift(-1) - 1).where(ranks.notna()) for horizon in horizons}
    if too_far := [horizon for horizon, x in later.items() if not x.notna().any(axis=None)]:
        raise DataError(f"No signal has {too_far[0] + 1:,} bars after it. Use shorter horizons, or supply more bars.")

    def by_quantile(figures: dict[int, list[float]]) -> pd.DataFrame:
        return pd.DataFrame(figures, pd.Index(members, name="quantile")).rename_axis(columns="horizon")

    excess = {horizon: x.sub(x.mean(axis=1), axis=0) for horizon, x in later.items()}
    correlations = {h: _correlation(ranks.where(x.notna()).rank(axis=1), x.rank(axis=1)) for h, x in later.items()}
    return SignalAnalysis(
        pd.DataFrame(correlations).dropna(how="all").rename_axis(columns="horizon"),
        by_quantile({h: [x.where(own).mean(axis=1).mean() for own in members.values()] for h, x in excess.items()}),
        by_quantile({h: [_turnover(own, h) for own in members.values()] for h in horizons}),
        pd.Series({h: _correlation(ranks, ranks.shift(h)).mean() for h in horizons}).rename_axis("horizon"),
    )


def _checked_horizons(horizons: Sequence[int]) -> list[int]:
    given = np.atleast_1d(horizons)
    if given.ndim != 1 or given.dtype.kind not in "iu" or not len(given) or given.min() < 1:
        raise ConfigError(f"horizons is {horizons!r}, but must list whole numbers of bars, such as [1, 5, 20].")
    return sorted(set(given.tolist()))


def _wide(tables: Instruments, column: str, times: pd.DatetimeIndex) -> pd.DataFrame:
    return pd.DataFrame({symbol: x[column].reindex(times).to_numpy() for symbol, x in tables.items()}, times)


def _values(signal: object, instruments: Instruments, times: pd.DatetimeIndex, universe: str | None) -> pd.DataFrame:
    """Return the signal as a table of `times` by instruments, with NaN outside the universe."""
    if universe is None and not isinstance(signal, str):
        return _checked_table(signal, instruments, times)
    from btprep.layers.features import features_for, one_channel  # TensorFlow loads only for an expression

    members = members_of(universe, instruments, one_channel)
    inside = pd.DataFrame({symbol: times.isin(members.get(symbol, times)) for symbol in instruments}, times)
    if not isinstance(signal, str):
        return _checked_table(signal, instruments, times).where(inside)
    features = features_for(instruments, signal, cross_asset_columns(instruments))
    if len(names := features.channel_names) > 1:
        raise ConfigError(f"{signal!r} gives {len(names)} channels, but a signal is one. Pick one, as {names[0]!r}.")
    assets = replace(Universe.side_by_side(instruments, features.columns), members=members)
    columns = {symbol: pd.Series(x, assets.frames[symbol].index) for symbol, x in one_channel(assets, signal).items()}
    return pd.DataFrame(columns, times).where(inside)


def _checked_table(signal: object, instruments: Instruments, times: pd.DatetimeIndex) -> pd.DataFrame:
    if not isinstance(signal, pd.DataFrame) or not isinstance(signal.index, pd.DatetimeIndex):
        raise DataError("A signal is an expression, or a DataFrame on the bars' times with a column for each symbol.")
    if unknown := [name for name in signal.columns if name not in instruments]:
        advice = suggest(str(unknown[0]), instruments)
        raise DataError(f"The signal has the symbol {quoted(unknown[0])}, which the bars lack. {advice}")
    numeric = all(map(pd.api.types.is_numeric_dtype, signal.dtypes))
    if not (numeric and signal.index.is_unique and signal.columns.is_unique):
        raise DataError("The signal must hold numbers, with each time and each symbol once.")
    table = signal.tz_localize(None) if times.tz is None and are_days(times) else signal  # days keep their local date
    if len(stray := table.index[~table.index.isin(times)]):
        raise DataError(
            f"The signal has the time {stray[0].isoformat()}, which is no bar's. Stamp each value with the start of "
            "the bar at whose close it is known, in the bars' time zone."
        )
    return table.astype(float).reindex(times, columns=list(instruments))


def _correlation(a: pd.DataFrame, b: pd.DataFrame) -> pd.Series:
    """Return Pearson's correlation in each row, over the columns that both have. It is NaN if either is constant."""
    a, b = (x.sub(x.mean(axis=1), axis=0) for x in (a.where(b.notna()), b.where(a.notna())))
    return (a * b).sum(axis=1) / np.sqrt((a**2).sum(axis=1) * (b**2).sum(axis=1))


def _turnover(members: pd.DataFrame, horizon: int) -> float:
    earlier = members.shift(horizon, fill_value=False)
    return ((members & ~earlier).sum(axis=1) / members.sum(axis=1))[earlier.any(axis=1)].mean()


def _t_statistic(x: np.ndarray, horizon: int) -> float:
    """Return the mean's Newey-West t. The lags run to twice the overlap, as Bartlett's weights halve the middle."""
    if len(x) < 2 or not np.ptp(x):
        return np.nan
    gaps, lags = x - x.mean(), 2 * (horizon - 1)
    covariances = sum(2 * (1 - lag / (lags + 1)) * gaps[lag:] @ gaps[:-lag] for lag in range(1, lags + 1))
    return x.sum() / np.sqrt(gaps @ gaps + covariances)
