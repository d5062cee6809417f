"""`backtest`: positions that were made anywhere, checked and then traded as a rule's are."""

import functools
import warnings
from dataclasses import replace
from typing import cast

import numpy as np
import pandas as pd

from btprep.data.instruments import Bars, Instruments, all_times, as_instruments, by_symbol, is_lone, of_symbol
from btprep.data.names import PRICES
from btprep.errors import BtprepWarning, ConfigError, DataError, quoted, suggest
from btprep.evaluation.backtest import Backtester, Each
from btprep.evaluation.doubts import Doubts
from btprep.evaluation.look_ahead import TARGET_COLUMN
from btprep.evaluation.result import Result
from btprep.market import Market
from btprep.market.accounts import traded_symbols
from btprep.market.panels import Panel
from btprep.simulation.cache import FeatureCache
from btprep.strategies.model import as_strategy
from btprep.strategies.rules import POSITION, Rule


def backtest(
    targets: pd.Series | pd.DataFrame, bars: Bars, market: Market | None = None, *, engine: str = "simulator"
) -> Each[Result]:
    """Trade positions that were made elsewhere, with the costs and rules of `market`.

    Args:
        targets: a Series on the bars' times, or for several instruments a DataFrame with a column for each symbol. Each
            value is the position chosen at that bar's close, which is filled at the next open. NaN, or a time that is
            left out, keeps the last. Before the first it is flat. With one DataFrame of bars, each column of a
            DataFrame of targets is a backtest of its own, such as one setting of a rule, and its verdict allows for
            the number of columns tried.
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
        found: Each[Result] = _each_column(columns, labels, lone, market, engine)
    else:
        given = _by_position(targets, market, instruments)
        held = {symbol: _on_times(of_symbol(symbol), x, times) for symbol, x in given.items()}
        with_targets = {symbol: x.assign(**{TARGET_COLUMN: held.get(symbol, 0.0)}) for symbol, x in instruments.items()}
        found = _backtester(market)(with_targets, None, engine)
    if leaks := [text for result in by_symbol(found).values() for text in result.look_ahead]:
        warnings.warn(leaks[0], BtprepWarning, stacklevel=2)
    return found


def _each_column(
    columns: dict[str, pd.Series], labels: dict[str, str], bars: pd.DataFrame, market: Market, engine: str
) -> dict[str, Result]:
    """A backtest of one instrument for each column of targets. They share all that is worked out from the bars."""
    backtester = _backtester(market)

    def work(cache: FeatureCache, panel: Panel, rows: range) -> dict[str, Result]:
        caches = [cache.replaced({POSITION: [x.to_numpy()[:, None]]}) for x in columns.values()]
        results, doubts = backtester.results(engine, caches, panel, rows), Doubts(market, panel, [TARGET_COLUMN])
        return {
            name: doubts.attach(replace(result, trials=len(columns)), targets.to_numpy(), labels[name])
            for (name, targets), result in zip(columns.items(), results, strict=True)
        }

    return cast(dict, backtester.for_each_account(as_instruments(bars.assign(**{TARGET_COLUMN: 0.0})), None, work))


@functools.lru_cache(maxsize=8)
def _backtester(market: Market) -> Backtester:
    return Backtester(as_strategy(Rule(TARGET_COLUMN), market), market)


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
