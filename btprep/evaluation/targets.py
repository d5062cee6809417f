"""`backtest`: positions that were made anywhere, checked and then traded as a rule's are."""

import functools
import warnings
from collections.abc import Iterable
from typing import cast

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, Instruments, all_times, as_instruments, is_lone, of_symbol
from btprep.data.names import PRICES
from btprep.errors import BtprepWarning, ConfigError, DataError, quoted, suggest
from btprep.evaluation.backtest import Backtester, Each
from btprep.evaluation.result import Result
from btprep.market import Market
from btprep.market.accounts import traded_symbols
from btprep.market.panels import Panel
from btprep.simulation.cache import FeatureCache
from btprep.strategies.model import as_strategy
from btprep.strategies.rules import POSITION, Rule

COLUMN = "btprep_target"  # the targets ride on the bars, for a rule to read
HORIZONS = 1, 5, 20  # bars, over which a label that leaks is looked for
MOST_SAMPLES = 5000  # evenly spaced, which is enough to tell a correlation to within 0.05
MOST_CORRELATION, STANDARD_ERRORS = 0.3, 3  # real signals seldom pass 0.1, and an unshifted label gives about 0.8


def backtest(
    targets: pd.Series | pd.DataFrame, bars: Bars, market: Market | None = None, *, engine: str = "simulator"
) -> Each[Result]:
    """Trade positions that were made elsewhere, with the costs and rules of `market`.

    Args:
        targets: a Series on the bars' times, or for several instruments a DataFrame with a column for each symbol. Each
            value is the position chosen at that bar's close, which is filled at the next open. NaN, or a time that is
            left out, keeps the last. Before the first it is flat. With one DataFrame of bars, each column of a
            DataFrame of targets is a backtest of its own, such as one setting of a rule.
        bars: one DataFrame, or `{symbol: DataFrame}`.
        market: by default, `Market()`.
        engine: "simulator", or "backtrader" to have a real Cerebro fill the orders and keep the account.

    Returns:
        A `Result`, or `{symbol: Result}` for several instruments that do not share an account, or `{column: Result}`
        for several columns of targets on one instrument.

    Example:
        btprep.backtest(np.sign(bars.close.diff(20)), bars, btprep.Market(fee=0.0005)).verdict()
    """
    if isinstance(targets, pd.DataFrame) and set(PRICES) <= set(targets.columns):
        raise DataError("The targets have the columns of bars. They come first, as in backtest(targets, bars).")
    market, instruments = Market() if market is None else market, as_instruments(bars)
    if not isinstance(market, Market):
        raise ConfigError(f"market must be a btprep.Market, but it is {market!r:.200}.")
    times = all_times(instruments.values())
    if is_lone(instruments) and isinstance(targets, pd.DataFrame) and targets.shape[1] > 1:
        for name in targets.columns[targets.columns.duplicated()][:1]:
            raise DataError(f"The targets have several columns called {quoted(name)}. Give each a name of its own.")
        [lone], labels = instruments.values(), {name: f" in the column {quoted(name)}" for name in targets}
        columns = {name: _on_times(label, targets[name], times) for name, label in labels.items()}
        _warn_of_look_ahead((labels[name], x, lone["close"]) for name, x in columns.items())
        return _each_column(columns, lone, market, engine)
    held = {
        symbol: _on_times(of_symbol(symbol), x, times)
        for symbol, x in _by_position(targets, market, instruments).items()
    }
    if market.legs == 1:  # a spread has no return of its own to compare with
        _warn_of_look_ahead((of_symbol(symbol), x, instruments[symbol]["close"]) for symbol, x in held.items())
    with_targets = {symbol: x.assign(**{COLUMN: held.get(symbol, 0.0)}) for symbol, x in instruments.items()}
    return _backtester(market)(with_targets, None, engine)


def _each_column(columns: dict[str, pd.Series], bars: pd.DataFrame, market: Market, engine: str) -> dict[str, Result]:
    """A backtest of one instrument for each column of targets. They share all that is worked out from the bars."""
    backtester = _backtester(market)

    def work(cache: FeatureCache, panel: Panel, rows: range) -> dict[str, Result]:
        caches = [cache.replaced({POSITION: [x.to_numpy()[:, None]]}) for x in columns.values()]
        return dict(zip(columns, backtester.results(engine, caches, panel, rows), strict=True))

    return cast(dict, backtester.for_each_account(as_instruments(bars.assign(**{COLUMN: 0.0})), None, work))


@functools.lru_cache(maxsize=8)
def _backtester(market: Market) -> Backtester:
    strategy = as_strategy(Rule(COLUMN), market)
    strategy.origin = COLUMN  # always the same rule, so its traces can be kept
    return Backtester(strategy, market)


def _by_position(targets: object, market: Market, instruments: Instruments) -> dict[str, pd.Series]:
    """The targets of each position, under the symbol of its first leg."""
    symbols = traded_symbols(market, instruments)[:: market.legs]
    if isinstance(targets, pd.DataFrame) and targets.shape[1] == 1 and (is_lone(symbols) or market.legs > 1):
        targets = targets.iloc[:, 0]
    if isinstance(targets, pd.Series) and len(symbols) == 1:
        return {symbols[0]: targets}
    if not isinstance(targets, pd.DataFrame) or is_lone(symbols) or market.legs > 1:
        wanted = "a Series" if len(symbols) == 1 else "a DataFrame with a column for each symbol,"
        raise DataError(f"The targets must be {wanted} on the bars' times, but their type is {type(targets).__name__}.")
    for name in targets.columns:
        if name not in symbols:
            raise DataError(
                f"The targets have the symbol {quoted(name)}, which is not traded. {suggest(str(name), symbols)}"
            )
    for symbol in symbols:
        if (count := list(targets.columns).count(symbol)) != 1:
            raise DataError(
                f"The targets have {count} columns for {quoted(symbol)}, but need one. To trade only some of the "
                "instruments, name them in Market(symbols=...)."
            )
    return {symbol: targets[symbol] for symbol in symbols}


def _on_times(label: str, targets: pd.Series, times: pd.DatetimeIndex) -> pd.Series:
    """The target in force at each of the bars' `times`. In an error, `label` follows "The targets"."""
    index, whose = targets.index, f"The targets{label}"
    if not len(targets):
        raise DataError(f"{whose} are empty. Give a position for at least one bar.")
    if not isinstance(index, pd.DatetimeIndex):
        raise DataError(f"{whose} begin at {quoted(index[0])}, which is no time. Give them the bars' index.")
    if (index.tz is None) != (times.tz is None):
        zone, bars = ("no zone", "have one") if index.tz is None else ("a zone", "have none")
        raise DataError(
            f"{whose} begin at {index[0].isoformat()}, with {zone}, but the bars {bars}. Use the bars' index."
        )
    index = index if times.tz is None else index.tz_convert(times.tz)
    values = pd.to_numeric(targets, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    faults = (
        {}
        if index.equals(times)
        else {
            "which is no bar's time. Stamp each with the start of the bar at whose close it is chosen": ~index.isin(
                times
            ),
            "a second time. Give each time once": index.duplicated(),
        }
    )
    faults["which is not a finite number. Use NaN to keep the last"] = ~np.isfinite(values) & targets.notna().to_numpy()
    for fault, where in faults.items():
        for row in np.flatnonzero(where)[:1]:
            raise DataError(f"{whose} have {quoted(targets.iloc[row])} at {index[row].isoformat()}, {fault}.")
    return pd.Series(values, index).reindex(times).ffill().fillna(0.0)


def _warn_of_look_ahead(series: Iterable[tuple[str, pd.Series, pd.Series]]) -> None:
    """One warning, for the first labelled targets that foretell their closes better than anything real does."""
    for label, targets, closes in series:
        held, close = targets.reindex(closes.index).to_numpy(), closes.to_numpy()
        for horizon in HORIZONS:
            step = len(close) // MOST_SAMPLES + 1
            rows = np.arange(0, len(close) - horizon, step)
            own, ahead = held[rows], close[rows + horizon] / close[rows]
            samples = len(rows) * min(step / horizon, 1)  # returns that overlap count once
            if samples < 10 or not np.ptp(own) or not np.ptp(ahead):
                continue
            correlation = np.corrcoef(pd.Series(own).rank(), pd.Series(ahead).rank())[0, 1]
            margin = STANDARD_ERRORS / np.sqrt(samples - 3)
            if abs(correlation) > np.tanh(np.arctanh(MOST_CORRELATION) + margin):
                span = "the next bar" if horizon == 1 else f"the next {horizon} bars"
                warnings.warn(
                    f"The targets{label} have a correlation of {correlation:+.2f} with the return over "
                    f"{span}, which is implausibly good: they may look ahead, as a label that was not shifted does. "
                    "Each must use nothing later than its own bar's close.",
                    BtprepWarning,
                    stacklevel=3,
                )
                return
