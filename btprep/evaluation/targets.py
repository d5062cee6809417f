"""`backtest`: positions that were made anywhere, checked and then traded with no model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd

from btprep._runtime.limits import visible_cores
from btprep.data.calendar import are_days
from btprep.data.instruments import (
    Bars,
    Instruments,
    Universe,
    all_times,
    as_instruments,
    by_symbol,
    is_lone,
    of_symbol,
)
from btprep.data.names import PRICES
from btprep.errors import ConfigError, DataError, quoted, suggest, warn
from btprep.evaluation.accounting import require_engine, result_of, result_of_run
from btprep.evaluation.look_ahead import BarChecks
from btprep.evaluation.result import Each, Result
from btprep.market import Market, quick
from btprep.market.orders import order
from btprep.market.panels import Panel, make_panels
from btprep.market.sizing import position_range
from btprep.market.state import Account, Accounts, rows_of, traded_symbols
from btprep.simulation.positions import MOST_PLAIN_STEPS, Asked, PositionSimulator

ROUNDING = 1e-6  # an optimiser's long-only weights may be this far below 0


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
    require_engine(engine)
    times, several = all_times(instruments.values()), isinstance(targets, pd.DataFrame) and targets.shape[1] > 1
    if is_lone(instruments) and several:
        found: Each[Result] = _each_column(targets, market, instruments, engine)
    else:
        columns = _by_position(targets, market, instruments)
        given = {symbol: _checked(of_symbol(symbol), x, times, market) for symbol, x in columns.items()}
        traders = _traders(market, instruments, engine)
        symbols = [symbol for each in traders for symbol in each.panel.instruments]
        found = Accounts(market, symbols).by_account([each(given, times) for each in traders])
    if leaks := [text for result in by_symbol(found).values() for text in result.look_ahead]:
        warn(leaks[0])
    return found


class TargetTrader:
    """Backtests any number of sets of targets on one account, and prepares its bars only once."""

    def __init__(self, market: Market, panel: Panel, engine: str, backtests: int) -> None:
        """`backtests` counts all that are to be run, which helps to decide whether compiling will pay."""
        self._market, self._engine, self.panel = market, engine, panel.warmed_up(0)
        self._rows = np.s_[panel.first_ready(0) :]
        self._simulator = PositionSimulator(market, self.panel.at(self._rows), MOST_PLAIN_STEPS // backtests)
        self._checks = BarChecks(market, self.panel, ())

    def __call__(self, given: dict[str, np.ndarray], times: pd.DatetimeIndex, label: str = "") -> Result:
        """Trade each position's targets, which are NaN at those of the `times` that have none.

        In a message, `label` follows "The targets".
        """
        market, panel = self._market, self.panel
        rows = np.s_[:] if len(times) == len(panel) else times.get_indexer(panel.times)
        symbols, present = list(panel.instruments)[:: market.legs], panel.bars.present.T
        each = [_asked(given[x], rows, own, market.decide_every) for x, own in zip(symbols, present, strict=False)]
        asked = Asked(*(np.stack(columns, axis=1) for columns in zip(*each, strict=True)))
        if self._engine == "simulator":
            result = result_of_run(market, panel, self._simulator(rows_of(asked, self._rows)))
        else:
            result = self._in_backtrader(asked)
        held = [x.position[len(panel) - len(frame) :] for x, frame in zip(each, panel.frames, strict=True)]
        return self._checks.attach(result, np.concatenate(held), label)

    def _in_backtrader(self, asked: Asked) -> Result:
        from btprep.market.cerebro import run_cerebro  # backtrader loads only for those who ask for it

        def place_order(row: int, account: Account) -> tuple[Account, np.ndarray]:
            position, renewed = rows_of(asked, [row])
            return order(quick, self._market, account, position, self.panel.bar_at(row), renewed), position

        return result_of(self._market, self.panel, run_cerebro(self._market, self.panel, self._rows.start, place_order))


def _traders(market: Market, instruments: Instruments, engine: str, columns: int = 1) -> list[TargetTrader]:
    """Make a trader for each account that has bars. Each will backtest `columns` sets of targets."""
    panels = [x for x in make_panels(market, instruments, (), _one_channel) if x.first_ready(0) < len(x)]
    if not panels:
        raise DataError("There are no bars to trade. Hold some out with split(bars, test=0.2).")
    held = {symbol for panel in panels for symbol in panel.instruments}
    if left_out := [symbol for symbol in traded_symbols(market, instruments) if symbol not in held]:
        warn(f"Left out {', '.join(left_out)}, with no bars to trade.")
    return [TargetTrader(market, panel, engine, columns * len(panels)) for panel in panels]


def _one_channel(universe: Universe, expression: str) -> dict[str, np.ndarray]:
    from btprep.layers.features import one_channel  # TensorFlow loads only if the market has an expression

    return one_channel(universe, expression)


def _each_column(targets: pd.DataFrame, market: Market, instruments: Instruments, engine: str) -> dict[str, Result]:
    """Backtest each column of targets on one instrument, on every core."""
    if targets.columns.has_duplicates:
        name = targets.columns[targets.columns.duplicated()][0]
        raise DataError(f"The targets have several columns called {quoted(name)}. Give each a name of its own.")
    trader = _traders(market, instruments, engine, targets.shape[1])[0]

    def trade(name: str) -> Result:
        label, times = f" in the column {quoted(name)}", trader.panel.times
        given = by_symbol(_checked(label, targets[name], times, market))
        return trader(given, times, label)._with(trials=targets.shape[1])

    first, *others = targets.columns
    results = {first: trade(first)}  # alone, since it may have to compile
    pool = ThreadPoolExecutor(visible_cores(), "btprep-backtest")
    try:
        return results | dict(zip(others, pool.map(trade, others), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _by_position(targets: object, market: Market, instruments: Instruments) -> dict[str, pd.Series]:
    """Split the targets by position, under the symbol of each position's first leg."""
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


def _asked(given: np.ndarray, rows: np.ndarray | slice, present: np.ndarray, stride: int) -> Asked:
    """Return the target in force at each of an account's `rows`, and whether it follows a bar with none.

    A target on a bar where the asset is not `present` counts for the asset's next bar.
    """
    blank, renewed = np.isnan(given), np.zeros(len(present), bool)
    if not blank.any():
        return Asked(given[rows], renewed)
    new = np.diff(np.cumsum(~blank)[rows][present], prepend=0) > 0
    count = np.cumsum(new & ~np.r_[True, new][:-1])
    renewed[present] = count > np.r_[np.zeros(stride, int), count][:-stride]  # for as long as the next decision takes
    return Asked(pd.Series(given).ffill().fillna(0.0).to_numpy()[rows], renewed)


def _checked(label: str, targets: pd.Series, times: pd.DatetimeIndex, market: Market) -> np.ndarray:
    """Check the targets, and return the one that is given at each of the `times`, or NaN."""
    index, whose = targets.index, f"The targets{label}"
    if not len(targets):
        raise DataError(f"{whose} are empty. Give a position for at least one bar.")
    if not isinstance(index, pd.DatetimeIndex):
        raise DataError(f"{whose} begin at {quoted(index[0])}, which is no time. Give them the bars' index.")
    if index.tz is not None and times.tz is None and are_days(times):  # daily bars keep their local date
        index = index.tz_localize(None)
    if (index.tz is None) != (times.tz is None):
        zone, bars = ("no zone", "have one") if index.tz is None else ("a zone", "have none")
        raise DataError(
            f"{whose} begin at {index[0].isoformat()}, with {zone}, but the bars {bars}. Use the bars' index."
        )
    index = index if times.tz is None else index.tz_convert(times.tz)
    values = pd.to_numeric(targets, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    faults, (low, high) = {}, position_range(market)
    if not index.equals(times):
        unknown = (
            "which is no bar's time. Stamp each with the start of the bar at whose close it is chosen, as "
            "targets.set_axis(times[times.searchsorted(targets.index, 'right') - 1]) does for a calendar's month ends"
        )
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
