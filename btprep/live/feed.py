"""What a trader is fed: bars and accounts as users hold them, checked and turned into the arrays of a step."""

import functools
import math
import warnings
from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.instruments import (
    ONE_INSTRUMENT,
    SHORTEST_BAR,
    Instruments,
    is_lone,
    of_symbol,
    require_same_starts,
)
from btprep.data.names import identifier, is_time_name, names_another_time, ranked_role
from btprep.data.schema import DataSchema
from btprep.data.spacing import bar_size
from btprep.errors import BtprepWarning, DataError
from btprep.layers.base import TIME
from btprep.live.step import CompiledStep, RefusedBar, compiled_step_for
from btprep.live.symbols import SymbolLayout, require_fed, symbols_to_trade
from btprep.market import Market, hours
from btprep.strategies.strategy import Strategy

BARS_TO_JUDGE = 32  # to notice that they are of another size than in training
LONG_GAP_SECONDS, LONG_GAP_BARS = 12 * hours.DAY, 5  # a gap must pass both, so that holidays do not

Given = TypeVar("Given")

Cells = dict[str, Any]  # one bar, by the names that `read_bars` gives its columns, with its "time"

_ROWS = Mapping, pd.Series, pd.DataFrame, tuple


class FeedValidator:
    """Knows the bars that a trader has had, and so which it can take next: their symbols, times and kind.

    Its checks change nothing, so a refused bar leaves no trace.
    """

    def __init__(
        self, strategy: Strategy, market: Market, schema: DataSchema | None, asked: Sequence[str] | None
    ) -> None:
        """With no `schema`, as for a rule that has met no bars, it learns their size from their times."""
        self.strategy, self._market, self.asked = strategy, market, asked
        zoned = any(hours.read_session(text).zone for text in market.hours)
        self.schema, self._trained = schema or DataSchema(bar_seconds=0, zoned=zoned, absent=()), schema is not None
        self.first_times: tuple[float, ...] = ()  # in epoch seconds, kept only to learn that size
        self.compiled: CompiledStep | None = None  # until the first bars or a state show which symbols there are
        self.seen = -math.inf  # the last bar's time, in epoch seconds
        self.zoned: bool | None = None
        self.names: tuple[str, ...] = ()  # the last header that `btprep predict` read
        self._starts: dict[int, float] = {}  # of the last bar of each asset, if they share an account
        self._first_bars: dict[pd.Timestamp, np.ndarray] = {}

    @property
    def needs_symbols(self) -> bool:
        """Whether bars must come by symbol."""
        if self.compiled:
            return not is_lone(self.compiled.layout.traded)
        market, borrows = self._market, any("." in name for name in self.strategy.columns)
        return bool(self.asked or market.one_account or market.symbols or borrows)

    def find_step(self, symbols: Collection[str]) -> CompiledStep:
        """The trader's compiled step, or the one that it would have if its first bars had these symbols."""
        return self.compiled or compiled_step_for(
            self.strategy, self._market, symbols_to_trade(self._market, self.asked, symbols)
        )

    def fix_symbols(self, symbols: Collection[str]) -> SymbolLayout:
        """Settle the symbols, for a caller who knows them all before any bar."""
        self.compiled = self.find_step(symbols)
        return self.compiled.layout

    def place(self, layout: SymbolLayout, bars_by_symbol: Mapping[str, Given | None]) -> dict[int, Given]:
        """The bars by row of the table. As in a backtest, others are passed over only if those to trade were named."""
        placed: dict[int, Given] = {}
        for symbol, given in bars_by_symbol.items():
            if (at := layout.find(symbol)) is not None:
                placed |= {} if given is None else {at: given}
            elif is_lone([symbol, *layout.traded]):
                form = "without a symbol" if symbol else "as {symbol: bar}"
                raise DataError(f"This trader's first bars came {form}, so all must.")
            elif not (self.asked or self._market.named_symbols):
                raise DataError(
                    f"This trader trades {', '.join(layout.traded)}, and has no place for {symbol!r}. Name every "
                    "symbol from the start, with agent.live(symbols=[...]) or --symbols."
                )
        return placed

    def check_series(self, layout: SymbolLayout, instruments: Instruments) -> dict[int, pd.DataFrame]:
        """A backtest's checks of many bars at once. Returns those that it reads and that have bars, placed."""
        frames = self.place(layout, {symbol: x for symbol, x in instruments.items() if len(x)})
        if traded := {layout.symbols[at]: x for at, x in frames.items() if at < len(layout.traded)}:
            if self._trained:
                self.schema.compare(traded.values(), self.strategy.columns_read)
            if self._market.one_account:
                try:
                    require_same_starts(traded)
                except DataError as error:
                    warnings.warn(str(error), BtprepWarning, stacklevel=3)
        return frames

    def check_time(self, layout: SymbolLayout, time: pd.Timestamp, rows: Collection[int]) -> None:
        """Check that bars of these rows of the table can come next, at this time."""
        zoned = time.tz is not None
        if self.zoned is None:
            hours.check_zones(self._market.hours, zoned)
        elif zoned != self.zoned:
            raise DataError(
                f"The time {time.isoformat()} has {'a' if zoned else 'no'} zone, unlike the trader's earlier bars. "
                "Write every time the same way."
            )
        if self.has_seen(time):
            last = self.timestamp(self.seen).isoformat()
            problem = "has been seen already" if time.timestamp() == self.seen else f"is before the last, at {last}"
            raise RefusedBar(f"The bar at {time.isoformat()} {problem}. Give each closed bar once, in order.")
        if self._starts:
            self._check_start(layout, time, [at for at in rows if at < len(layout.traded)])

    def has_seen(self, time: pd.Timestamp) -> bool:
        return time.timestamp() <= self.seen and (time.tz is not None) == self.zoned

    def warn_of_oddities(self, time: pd.Timestamp, row: np.ndarray) -> None:
        """Warn of a long gap, or of another kind of bars than in training. `row` is the first instrument's."""
        size = self.schema.bar_seconds
        if size and max(LONG_GAP_SECONDS, LONG_GAP_BARS * size) < time.timestamp() - self.seen < math.inf:
            warnings.warn(
                f"The bar at {time.isoformat()} comes long after the last, at {self.timestamp(self.seen)}. The "
                "features take it for the very next, and no earlier bar can follow it.",
                BtprepWarning,
                stacklevel=3,
            )
        if self._trained and len(self._first_bars) < BARS_TO_JUDGE and not np.isnan(row[0]):
            self._first_bars[time if time.tz is None else time.tz_convert("UTC")] = row[: len(COLUMNS)]
            if len(self._first_bars) == BARS_TO_JUDGE:
                frame = pd.DataFrame(list(self._first_bars.values()), list(self._first_bars), COLUMNS)
                self.schema.compare([frame], {TIME} & {*self.strategy.columns_read})

    def note(self, layout: SymbolLayout, time: pd.Timestamp, rows: Collection[int]) -> None:
        """Note that bars of these rows have been taken."""
        self.seen, self.zoned = time.timestamp(), time.tz is not None
        if self._market.one_account:
            self._starts |= {at: self.seen for at in rows if at < len(layout.traded)}

    def bar_seconds(self, later: Sequence[float]) -> float:
        """The size of its bars once those at the `later` times have come, or 0 if that is not yet known."""
        if self._trained or len(self.first_times) == BARS_TO_JUDGE:
            return self.schema.bar_seconds
        times = pd.to_datetime([*self.first_times, *later][-BARS_TO_JUDGE:], unit="s").round("us")
        return bar_size(pd.DataFrame(index=times)).total_seconds() if len(times) > 1 else 0.0

    def learn_size(self, later: Sequence[float]) -> None:
        """Note the times of bars that have been taken, while it has too few to know their size."""
        if not self._trained and len(self.first_times) < BARS_TO_JUDGE:
            self.schema = self.schema.model_copy(update={"bar_seconds": self.bar_seconds(later)})
            self.first_times = (*self.first_times, *later)[-BARS_TO_JUDGE:]

    def timestamp(self, seconds: float) -> pd.Timestamp:
        return pd.Timestamp(round(seconds * 1e6), unit="us", tz="UTC" if self.zoned else None)

    def _check_start(self, layout: SymbolLayout, time: pd.Timestamp, assets: list[int]) -> None:
        """`require_same_starts`, for one time. It only warns, as a trader with positions should go on answering."""
        last, start = max(self._starts.items(), key=lambda item: item[1])
        early = time.timestamp() - start < SHORTEST_BAR * self.schema.bar_seconds
        if early and assets and all(self._starts.get(at) != start for at in assets):
            warnings.warn(
                f"A bar of {layout.symbols[assets[0]]} opens during that of {layout.symbols[last]}, so they cannot "
                "share an account. Give bars of one period the same time, in one step.",
                BtprepWarning,
                stacklevel=4,
            )


def bars_by_symbol(given: Any) -> dict[str, Cells | None]:
    """One bar, or `{symbol: bar}`, in which None stands for a bar that is missing."""
    if isinstance(given, Mapping) and all(bar is None or isinstance(bar, _ROWS) for bar in given.values()):
        return {str(symbol): None if bar is None else _cells(bar) for symbol, bar in given.items()}
    return dict.fromkeys(ONE_INSTRUMENT, _cells(given))


def time_of(bars: Mapping[str, Cells | None]) -> pd.Timestamp:
    times = {symbol: _timestamp(cells.get("time")) for symbol, cells in bars.items() if cells is not None}
    if not times:
        raise DataError("There is no bar in this step. Give at least one.")
    if len(set(times.values())) > 1:
        listing = " and ".join(f"{symbol} is at {time.isoformat()}" for symbol, time in times.items())
        raise DataError(f"The bars of one step must share a time, but {listing}. Leave out a symbol that has no bar.")
    return times.popitem()[1]


def table_of(layout: SymbolLayout, bars: Mapping[int, Cells], optional: Collection[str]) -> np.ndarray:
    """[I, C], all NaN for an instrument with no bar. Stand-ins will do even where features read the `optional`."""
    table = np.full((len(layout.symbols), len(layout.columns)), np.nan)
    for instrument, cells in bars.items():
        require_fed(layout, instrument, cells, optional)
        where = of_symbol(layout.symbols[instrument])
        values = {name: _number(cells[name], f"The bar's {name}{where}") for name in layout.columns if name in cells}
        if math.isnan(values["close"]):
            raise DataError(f"The bar's close{where} is blank, but must be a positive number. Leave the bar out.")
        ends = values.setdefault("open", values["close"]), values["close"]
        values = {"high": max(ends), "low": min(ends), "volume": 0.0} | values
        table[instrument] = [values.get(name, math.nan) for name in layout.columns]
    return table


def report_of(layout: SymbolLayout, units: Any, equity: Any, entry: Any) -> np.ndarray:
    """The user's real account as [3, B, A], where NaN leaves a value to the paper account."""
    report = np.full((3, *layout.accounts.shape), np.nan)
    if units is None or equity is None:
        raise DataError("A real account needs both units and equity, since a position is the one over the other.")
    holders = layout.traded[:: layout.accounts.shape[1]]
    report[0] = _for_each("units", units, layout.traded).reshape(layout.accounts.shape)
    report[1] = _for_each("equity", equity, holders)[:, None]
    if entry is not None:
        report[2] = _for_each("entry", entry, layout.traded).reshape(layout.accounts.shape)
    return report


def _cells(bar: Any) -> Cells:
    if isinstance(bar, pd.DataFrame) and len(bar) == 1:
        bar = bar.iloc[0]
    if isinstance(bar, pd.Series):
        keys, values = (*bar.index.tolist(), "Index"), [*bar.tolist(), bar.name]
    elif isinstance(bar, Mapping):
        keys, values = tuple(bar), list(bar.values())
    elif isinstance(bar, tuple) and hasattr(bar, "_fields"):
        keys, values = bar._fields, list(bar)
    else:
        kind = f"DataFrame of {len(bar):,} rows" if isinstance(bar, pd.DataFrame) else type(bar).__name__
        raise DataError(
            f"A bar is one row, such as bars.iloc[n], or a dict with its time and prices, but this is a {kind}. "
            "Many earlier bars go to warm_up."
        )
    cells = {name: values[at] for name, at in _places(keys).items()}
    return cells | {"time": cells["index"]} if isinstance(cells.get("index"), date) else cells


@functools.lru_cache(maxsize=256)
def _places(keys: tuple) -> dict[str, int]:
    """Where each column is. As in a file, "Close", "c" and "Last" all name the close, and the best name wins."""
    names = list(map(str, keys))
    places = {identifier(name): at for at, name in enumerate(names)}
    roles = sorted((role[1], role[0], at) for at, name in enumerate(names) if (role := ranked_role(name)))
    for _, name, at in roles:
        places.setdefault(name, at)
    if times := [at for at, name in enumerate(names) if is_time_name(name) and not names_another_time(name)]:
        places.setdefault("time", times[0])
    return places


def _timestamp(value: Any) -> pd.Timestamp:
    """Numbers and other spellings are refused, since one value cannot show its unit or its order of day and month."""
    try:
        time = datetime.fromisoformat(value) if isinstance(value, str) else value
        if isinstance(time, date | np.datetime64) and not pd.isna(time):
            return pd.Timestamp(time)
    except ValueError:
        pass
    raise DataError(
        f'The bar\'s time is {value!r:.80}, but must be a datetime or ISO text, under "time" or as the name of its '
        'row. For epoch seconds, use pd.Timestamp(seconds, unit="s", tz="UTC").'
    )


def _number(value: Any, what: str) -> float:
    try:
        return math.nan if value is None or value is pd.NA else float(value)
    except (TypeError, ValueError, OverflowError):
        raise DataError(f"{what} is {value!r:.80}, but must be a number.") from None


def _for_each(name: str, given: Any, symbols: Sequence[str]) -> np.ndarray:
    if not isinstance(given, Mapping) and len(symbols) == 1:
        given = {symbols[0]: given}
    if not isinstance(given, Mapping) or set(given) != set(symbols):
        wanted = "one number" if len(symbols) == 1 else f"a dict with a number for each of {', '.join(symbols)}"
        raise DataError(f"{name} is {given!r:.200}, but must be {wanted}.")
    values = np.array([_number(given[symbol], name) for symbol in symbols])
    if not np.isfinite(values).all():
        raise DataError(f"{name} has the value {values[~np.isfinite(values)][0]}, but must be finite.")
    return values
