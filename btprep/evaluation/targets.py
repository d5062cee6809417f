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
from btprep.evaluation.look_ahead import RENEWED_COLUMN, TARGET_COLUMN
from btprep.evaluation.result import Result
from btprep.layers import Features
from btprep.market import Market
from btprep.market.accounts import traded_symbols
from btprep.market.panels import Panel
from btprep.market.sizing import position_range
from btprep.simulation.cache import FeatureCache
from btprep.strategies.rules import POSITION
from btprep.strategies.strategy import Decision, Input, Observation, State, Strategy

ROUNDING = 1e-6  # an optimiser's long-only weights may be this far below 0


class GivenTargets(Strategy):
    """Holds the targets that ride on the bars, and orders afresh those that are marked as renewed."""

    def __init__(self) -> None:
        columns = [TARGET_COLUMN, RENEWED_COLUMN]
        self.inputs = {POSITION: Input(Features(columns, columns))}

    def decide(self, observation: Observation, state: State) -> Decision:
        given = observation.encodings[POSITION]
        return Decision(given[..., 0], state, renewed=given[..., 1] > 0)


def backtest(
    targets: pd.Series | pd.DataFrame, bars: Bars, market: Market | None = None, *, engine: str = "simulator"
) -> Each[Result]:
    """Trade positions that were made elsewhere, with the costs and rules of `market`.

    Args:
        targets: a Series on the bars' times, or for several instruments a DataFrame with a column for each symbol. Each
            value is the position chosen at that bar's close, which is filled at the next open. It must lie in the range
            of the market's `positions`. NaN, or a time that is left out, keeps the last, and a target that follows
            such bars is a new order even if it equals the last. Before the first it is flat. With one DataFrame of
            bars, each column of a DataFrame of targets is a backtest of its own, such as one setting of a rule, and
            its verdict allows for the number of columns tried.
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
        columns = {name: _on_bars(label, targets[name], times, times, market) for name, label in labels.items()}
        found: Each[Result] = _each_column(columns, labels, lone, market, engine)
    else:
        given, with_targets = _by_position(targets, market, instruments), {}
        for symbol, x in instruments.items():
            own = _on_bars(of_symbol(symbol), given[symbol], times, x.index, market) if symbol in given else None
            with_targets[symbol] = _with_targets(x, own)
        found = _backtester(market)(with_targets, None, engine)
    if leaks := [text for result in by_symbol(found).values() for text in result.look_ahead]:
        warnings.warn(leaks[0], BtprepWarning, stacklevel=2)
    return found


def _each_column(
    columns: dict[str, np.ndarray], labels: dict[str, str], bars: pd.DataFrame, market: Market, engine: str
) -> dict[str, Result]:
    """A backtest of one instrument for each column of targets. They share all that is worked out from the bars."""
    backtester = _backtester(market)

    def work(cache: FeatureCache, panel: Panel, rows: range) -> dict[str, Result]:
        caches = [cache.replaced({POSITION: [x]}) for x in columns.values()]
        results, doubts = backtester.results(engine, caches, panel, rows), Doubts(market, panel, [TARGET_COLUMN])
        return {
            name: doubts.attach(replace(result, trials=len(columns)), targets[:, 0], labels[name])
            for (name, targets), result in zip(columns.items(), results, strict=True)
        }

    return cast(dict, backtester.for_each_account(as_instruments(_with_targets(bars, None)), None, work))


def _with_targets(bars: pd.DataFrame, targets: np.ndarray | None) -> pd.DataFrame:
    held, renewed = (0.0, 0.0) if targets is None else targets.T
    return bars.assign(**{TARGET_COLUMN: held, RENEWED_COLUMN: renewed})


@functools.lru_cache(maxsize=8)
def _backtester(market: Market) -> Backtester:
    return Backtester(GivenTargets(), market)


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


def _on_bars(
    label: str, targets: pd.Series, times: pd.DatetimeIndex, own: pd.DatetimeIndex, market: Market
) -> np.ndarray:
    """At each of an asset's `own` times, among the `times` of all: the target in force, and whether it is renewed.

    A target is renewed if it follows a bar with none. In an error, `label` follows "The targets".
    """
    given = _checked(label, targets, times, market)
    rows = np.s_[:] if len(own) == len(times) else times.get_indexer(own)
    held, counts = pd.Series(given).ffill().fillna(0.0).to_numpy()[rows], np.cumsum(~np.isnan(given))[rows]
    new = np.diff(counts, prepend=0) > 0  # one that fell on the asset's holiday counts for its next bar
    renewed = np.cumsum(new & ~np.r_[True, new[:-1]][: len(new)])
    waited = np.r_[np.zeros(market.decide_every), renewed][: len(new)]  # so that the next decision sees it
    return np.stack([held, renewed > waited], axis=1)


def _checked(label: str, targets: pd.Series, times: pd.DatetimeIndex, market: Market) -> np.ndarray:
    """The target that is given at each of the `times`, or NaN."""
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
    faults, (low, high) = {}, position_range(market)
    if not index.equals(times):
        unknown = "which is no bar's time. Stamp each with the start of the bar at whose close it is chosen"
        faults[unknown] = ~index.isin(times)
        faults["a second time. Give each time once"] = index.duplicated()
    faults["which is not a finite number. Use NaN to keep the last"] = ~np.isfinite(values) & targets.notna().to_numpy()
    beyond = f"which is beyond the market's positions, {list(market.positions)}. Widen those, or clip the targets"
    faults[beyond] = (values < low - ROUNDING) | (values > high + ROUNDING)
    for fault, where in faults.items():
        if where.any():
            row = where.argmax()
            raise DataError(f"{whose} have {quoted(targets.iloc[row])} at {index[row].isoformat()}, {fault}.")
    return values if index.equals(times) else pd.Series(values, index).reindex(times).to_numpy()
