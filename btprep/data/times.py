"""A column of dates, with perhaps a column of times of day, as instants."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from btprep.data.dates import ORDERS, SERIAL_DAYS, read_clock, read_day
from btprep.data.options import COUNTED_TIMES, ReadOptions, option
from btprep.data.report import quoted
from btprep.data.stamps import as_labels, split_stamps
from btprep.data.table import Table
from btprep.errors import DataError

NAT = np.datetime64("NaT", "us")

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_SECONDS_1980, _SECONDS_2100 = 315_532_800, 4_102_444_800


class UnsettledOrder(DataError):
    """More than one order of day, month and year fits. Another file of the same series may settle it."""


@dataclass(frozen=True)
class Times:
    wall: np.ndarray
    """As a clock in the row's own zone showed them, or NaT."""
    zones: pd.Categorical
    """The name of each row's zone, empty if it has none."""
    spelling: str
    """A key of ORDERS if the order had to be worked out; otherwise a few words for `btprep inspect`."""

    def __getitem__(self, rows: np.ndarray) -> "Times":
        return Times(self.wall[rows], self.zones[rows], self.spelling)


def condense(dates: pd.Series, clocks: pd.Series | None, date_format: str) -> dict[str, pa.Array]:
    """One block's times in the few compact columns that `read_times` takes. It needs no other block."""
    if "%" in date_format and dates.dtype.kind != "M":
        return {"instant": pa.array(_by_format([dates] if clocks is None else [dates, clocks], date_format))}
    if dates.dtype.kind == "M":
        columns = {"instant": pa.array(dates, from_pandas=True)}
    elif dates.dtype.kind in "iuf":
        columns = {"number": pa.array(dates, from_pandas=False)}
    else:
        columns = dict(zip(("day", "clock"), split_stamps(dates), strict=True))
    return columns if clocks is None else columns | {"clock_apart": as_labels(clocks)}


def read_times(columns: pd.DataFrame, table: Table, options: ReadOptions) -> Times:
    """The times of a whole table, from the columns of `condense` indexed by line number."""
    if "instant" in columns:
        times = _from_datetimes(columns["instant"], options.date_format.replace("auto", "dates"))
    elif "number" in columns:
        times = _from_numbers(columns["number"].to_numpy(), options.date_format)
    else:
        times = _from_text(columns["day"], columns["clock"].array, table, options.date_order)
    if "clock_apart" not in columns:
        return times
    since_midnight, zones = _read_clocks(columns["clock_apart"].array, apart=True)
    midnight = times.wall.astype("datetime64[D]")
    return Times(midnight + since_midnight, zones if any(zones.categories) else times.zones, times.spelling)


def _in_zone(wall: np.ndarray, zone: str, spelling: str) -> Times:
    return Times(wall, _one_zone(zone, len(wall)), spelling)


def _one_zone(zone: str, rows: int) -> pd.Categorical:
    return pd.Categorical.from_codes(np.zeros(rows, np.int8), [zone], validate=False)


def _from_datetimes(column: pd.Series, spelling: str) -> Times:
    index = pd.DatetimeIndex(column).as_unit("us")
    if index.tz is None:
        return _in_zone(index.to_numpy(), "", spelling)
    return _in_zone(index.tz_convert(None).to_numpy(), "UTC", spelling)


def _by_format(columns: list[pd.Series], date_format: str) -> pd.DatetimeIndex:
    first, *others = (pd.Index(as_labels(column).dictionary_decode(), dtype="str") for column in columns)
    text = first + " " + others[0] if others else first
    try:
        return pd.to_datetime(text, format=date_format, errors="coerce", utc="%z" in date_format.lower()).as_unit("us")
    except (ValueError, re.error) as error:
        raise DataError(f"date_format {date_format!r} cannot be used: {error}") from None


def _from_numbers(values: np.ndarray, unit: str) -> Times:
    known = values
    if not (finite := np.isfinite(values)).all():
        values, known = np.where(finite, values, np.nan), values[finite]
    typical = np.quantile(np.abs(known[:: len(known) // 1000 + 1]), 0.75, method="nearest") if len(known) else 0
    if unit == "excel" or (unit not in COUNTED_TIMES and SERIAL_DAYS[0] <= typical <= SERIAL_DAYS[1]):
        seconds = np.round((values - 25_569) * 86_400)  # a spreadsheet's day 25,569 is 1970-01-01
        return _in_zone(_instants(seconds * 1e6), "", "spreadsheet day numbers")
    if unit in _MICROSECONDS:
        return _in_zone(_instants(values * _MICROSECONDS[unit]), "UTC", f"epoch {unit}")
    for digits, spelling in ((8, "%Y%m%d"), (12, "%Y%m%d%H%M"), (14, "%Y%m%d%H%M%S")):
        if 17 <= typical / 10 ** (digits - 2) < 22:
            wall = _from_digits(values * 10 ** (14 - digits))
            if digits == 8 or np.count_nonzero(~np.isnat(wall)) > 0.9 * len(known):
                return _in_zone(wall, "", spelling)
    if typical < 10**8:  # a row count, more likely than a time before 1973
        return _in_zone(np.full(len(values), NAT), "", "numbers")
    return _in_zone(_from_epochs(values, known, typical), "UTC", "epochs")


def _from_epochs(values: np.ndarray, known: np.ndarray, typical: float) -> np.ndarray:
    """Each value's size gives its unit, as vendors change unit within a file. Near 1970 that fails, so one serves."""
    bounds, scales = [1e11, 1e14, 1e17], np.array(list(_MICROSECONDS.values()))
    smallest, largest = np.searchsorted(bounds, [known.min(), known.max()])
    if smallest != largest:
        each = values * scales[np.searchsorted(bounds, values)]
        modern = (each >= _SECONDS_1980 * 1e6) & (each <= _SECONDS_2100 * 1e6)
        if modern.sum() > 0.9 * len(known) and known.min() >= 0:
            return _instants(np.where(modern, each, np.nan))
    return _instants(values * scales[np.searchsorted(bounds, typical)])


def _instants(microseconds: np.ndarray) -> np.ndarray:
    usable = (microseconds > -8e15) & (microseconds < 8e15)  # within 250 years of 1970
    with np.errstate(invalid="ignore"):
        instants = np.rint(microseconds, out=microseconds).astype(np.int64).view("datetime64[us]")
    instants[~usable] = NAT
    return instants


def _from_digits(values: np.ndarray) -> np.ndarray:
    """Numbers that spell YYYYMMDDhhmmss."""
    day_codes, days = pd.factorize(values // 10**6, use_na_sentinel=False)
    clock_codes, clocks = pd.factorize(values % 10**6, use_na_sentinel=False)
    midnight = np.array([read_day(f"{day:.0f}", "ymd") for day in days], "datetime64[us]")
    since, _ = _read_clocks(pd.Categorical([f"{clock:06.0f}" for clock in clocks]))
    return midnight[day_codes] + since[clock_codes]


def _from_text(days: pd.Series, clocks: pd.Categorical, table: Table, order: str) -> Times:
    since_midnight, zones = _read_clocks(clocks)
    codes, spellings = days.array.codes, days.array.categories.tolist()  # in the order of their first rows
    readings = {
        each: np.array([read_day(day, each) for day in spellings], "datetime64[us]")
        for each in (ORDERS if order == "auto" else [order])
    }
    if order == "auto":
        order = _settle_order(readings, days, table)
    wall = readings[order or "ymd"][codes]
    wall += since_midnight
    return Times(wall, zones, order or "dates")


def _settle_order(readings: dict[str, np.ndarray], days: pd.Series, table: Table) -> str:
    """The one order in which all the dates exist and, failing that, run one way. Empty if it makes no difference."""

    def example(among: np.ndarray) -> tuple[str, str]:
        line = days.index[(days.array.codes == among.argmax()).argmax()]
        return table.at(line), quoted(days[line])

    dates = ~np.isnat(list(readings.values())).all(axis=0)
    fits = [order for order, reading in readings.items() if not np.isnat(reading[dates]).any()]
    if not fits:
        (here, this), (there, that) = (example(np.isnat(readings[order]) & dates) for order in ("mdy", "dmy"))
        raise DataError(
            f"{here}: {this} cannot be month-first, but {that} at {there} cannot be day-first. "
            f"Write all the dates one way, or set {option('date_order', 'dmy')} or 'mdy' to find the odd ones."
        )
    if len(fits) == len(ORDERS) and not _differences(readings, fits).any():
        return ""
    fits = [order for order in fits if _runs_one_way(readings[order][dates])] or fits
    if not (differences := _differences(readings, fits)).any():
        return fits[0]
    where, value = example(differences)
    raise UnsettledOrder(
        f"{where}: {' and '.join(ORDERS[order] for order in fits)} {'both' if len(fits) == 2 else 'all'} fit {value} "
        f"and every other date. Set {' or '.join(option('date_order', order) for order in fits)}."
    )


def _differences(readings: dict[str, np.ndarray], orders: list[str]) -> np.ndarray:
    return np.any([readings[order].view(np.int64) != readings[orders[0]].view(np.int64) for order in orders], axis=0)


def _runs_one_way(dates: np.ndarray) -> bool:
    return bool((dates[1:] >= dates[:-1]).all() or (dates[1:] <= dates[:-1]).all())


def _read_clocks(text: pd.Categorical, apart: bool = False) -> tuple[np.ndarray, pd.Categorical]:
    """The time since midnight and the zone. In a column apart, a blank is not midnight unless all are blank."""
    codes, spellings = text.codes, text.categories.tolist()
    if apart:  # spreadsheets turn 000500 into 500
        longest = max((len(clock) for clock in spellings if clock.isdigit()), default=0)
        spellings = [clock.zfill(longest + longest % 2) if clock.isdigit() else clock for clock in spellings]
    clocks = [read_clock(clock) if clock or not apart or len(spellings) == 1 else None for clock in spellings]
    since_midnight = np.array([clock and clock[0] for clock in clocks], "timedelta64[us]")
    zones = pd.Categorical([clock[1] if clock else "" for clock in clocks])
    return since_midnight[codes], zones[codes] if len(zones.categories) > 1 else _one_zone(zones[0], len(codes))
