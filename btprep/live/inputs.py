"""Checks bars and accounts as users hold them, and turns them into the arrays of a live step."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
import pandas as pd

from btprep.data.calendar import epoch_seconds
from btprep.data.instruments import ONE_INSTRUMENT, Instruments, of_symbol
from btprep.data.names import contract_number, identifier, is_time_name, names_another_time, ranked_role, standard_names
from btprep.errors import DataError
from btprep.live.doubts import CLOSE
from btprep.live.symbols import SymbolLayout, require_columns

Cells = dict[str, Any]  # one bar, by the names that `read_bars` gives its columns, with its "time"

# An equity of exactly 0 is refused: an account that is really lost goes below zero, or stops short of it.
NO_EQUITY = (
    "The equity is 0, as from a broker that is not answering, and would halt trading. Give the bar again with the real "
    "figure, or with no account."
)

_ROWS = Mapping, pd.Series, pd.DataFrame, tuple


def bars_by_symbol(given: Any) -> dict[str, Cells | None]:
    """Read one bar, or `{symbol: bar}`, in which None stands for a missing bar."""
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


def frames_of(moments: Mapping[pd.Timestamp, Mapping[str, Mapping[str, float]]]) -> Instruments:
    """Turn `{time: {symbol: bar}}` into `{symbol: DataFrame}`, in order of time."""
    rows: dict[str, dict] = {}
    for time in sorted(moments):
        for symbol, bar in moments[time].items():
            rows.setdefault(symbol, {})[time] = bar
    return {symbol: pd.DataFrame(list(own.values()), pd.DatetimeIndex(list(own))) for symbol, own in rows.items()}


def table_of(layout: SymbolLayout, bars: Mapping[int, Cells], optional: Collection[str]) -> np.ndarray:
    """Lay one time's bars out as [I, F], with a row of NaN for an instrument that has none.

    The `optional` columns may be absent even if a feature reads them, and then get stand-ins.
    """
    table = np.full((len(layout.symbols), len(layout.fields)), np.nan)
    for instrument, cells in bars.items():
        require_columns(layout, instrument, cells, optional)
        where = of_symbol(layout.symbols[instrument])
        if isinstance(cells.get("contract"), str):
            cells = cells | {"contract": contract_number(cells["contract"])}
        names = (name for name in layout.fields if name in cells)
        values = {name: _number(cells[name], f"The bar's {name}{where}") for name in names}
        if math.isnan(values["close"]):
            raise DataError(f"The bar's close{where} is blank, but must be a positive number. Leave the bar out.")
        ends = values.setdefault("open", values["close"]), values["close"]
        values = {"high": max(ends), "low": min(ends), "volume": 0.0} | values
        table[instrument] = [values.get(name, math.nan) for name in layout.fields]
    return table


def until(frames: Mapping[Any, pd.DataFrame], time: float) -> dict[Any, pd.DataFrame]:
    """Cut some bars off after a time, in epoch seconds, and leave out any frame that is then empty."""
    return {key: cut for key, bars in frames.items() if len(cut := bars[epoch_seconds(bars.index) <= time])}


def bars_in(table: np.ndarray) -> dict[int, np.ndarray]:
    """Pick out the rows of a table that have a bar."""
    return {at: row for at, row in enumerate(table) if not math.isnan(row[CLOSE])}


def report_of(layout: SymbolLayout, units: Any, equity: Any, entry: Any) -> np.ndarray:
    """Lay the user's real account out as [3, B, A]. Where a value is NaN, the paper account's is used."""
    report = np.full((3, *layout.accounts.shape), np.nan)
    if units is None or equity is None:
        raise DataError("A real account needs both units and equity, since a position is the one over the other.")
    holders = layout.traded[:: layout.accounts.shape[1]]
    if layout.removed:  # a removed symbol need not be reported, and is then taken to hold nothing
        units, equity, entry = (
            dict.fromkeys(layout.removed, blank) | dict(given) if isinstance(given, Mapping) else given
            for given, blank in [(units, 0.0), (equity, math.nan), (entry, math.nan)]
        )
    report[0] = _per_symbol("units", units, layout.traded).reshape(layout.accounts.shape)
    report[1] = _per_symbol("equity", equity, holders, layout.removed if len(holders) > 1 else ())[:, None]
    if entry is not None:
        report[2] = _per_symbol("entry", entry, layout.traded, layout.traded).reshape(layout.accounts.shape)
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
    """Find the index of each column. As in a file, "Close", "c" and "Last" all name the close, and the best wins."""
    names = list(map(str, keys))
    places = {identifier(name): at for at, name in enumerate(names)}
    roles = sorted((role[1], role[0], at) for at, name in enumerate(names) if (role := ranked_role(name)))
    for _, name, at in roles:
        places.setdefault(name, at)
    places |= {role: names.index(name) for name, role in standard_names(names).items()}
    if times := [at for at, name in enumerate(names) if is_time_name(name) and not names_another_time(name)]:
        places.setdefault("time", times[0])
    return places


def _timestamp(value: Any) -> pd.Timestamp:
    """Read a datetime or ISO text. One value in another form cannot show its unit or its order of day and month."""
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


def _per_symbol(name: str, given: Any, symbols: Sequence[str], may_be_blank: Collection[str] = ()) -> np.ndarray:
    """Check one figure of a real account, a number or `{symbol: number}`, and return it in the symbols' order."""
    if not isinstance(given, Mapping) and len(symbols) == 1:
        given = {symbols[0]: given}
    if not isinstance(given, Mapping) or set(given) != set(symbols):
        wanted = "one number" if len(symbols) == 1 else f"a dict with a number for each of {', '.join(symbols)}"
        raise DataError(f"{name} is {given!r:.200}, but must be {wanted}.")
    values = np.array([_number(given[symbol], name) for symbol in symbols])
    if (unusable := np.isinf(values) | (np.isnan(values) & ~np.isin(symbols, list(may_be_blank)))).any():
        raise DataError(f"{name} has the value {values[unusable][0]}, but must be finite.")
    return values
