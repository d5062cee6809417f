"""A column of dates, with perhaps a column of times of day, as instants."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from btprep.data.dates import ORDERS, SERIAL_DAYS, STAMP, read_clock, read_day
from btprep.data.options import COUNTED_TIMES, ReadOptions, option
from btprep.data.report import quoted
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


def read_times(days: pd.Series, clocks: pd.Series | None, table: Table, options: ReadOptions) -> Times:
    """Both columns are indexed by line number."""
    if "%" in options.date_format and days.dtype.kind != "M":
        text = _text(days) if clocks is None else _text(days) + " " + _text(clocks)
        return _by_format(text, options.date_format)
    if days.dtype.kind == "M":
        times = _from_datetimes(days, "dates")
    elif days.dtype.kind in "iuf":
        times = _from_numbers(days.to_numpy(np.float64, na_value=np.nan), options.date_format)
    else:
        times = _from_text(_text(days), table, options.date_order)
    if clocks is None:
        return times
    since_midnight, zones = _read_clocks(_text(clocks), apart=True)
    midnight = times.wall.astype("datetime64[D]")
    return Times(midnight + since_midnight, zones if any(zones.categories) else times.zones, times.spelling)


def split_stamps(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The date and the time of day of each stamp. Those shaped like the middle one are cut where it is cut."""
    model = re.match(STAMP, text.iloc[len(text) // 2])
    if not model:
        return split_stamps_slowly(text)
    end = model.end("day")
    start = model.start("clock") if model["clock"] else model.end()
    odd = (text.str.len() != model.end()) | (text.str.slice(end, start) != model.string[end:start])
    days, clocks = text.str.slice(0, end), text.str.slice(start)
    if odd.any():
        days[odd], clocks[odd] = (part.array for part in split_stamps_slowly(text[odd]))
    return days, clocks


def split_stamps_slowly(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    parts = pc.extract_regex(pa.array(text), STAMP)
    days, clocks = (pd.array(pc.struct_field(parts, name).fill_null(""), dtype="str") for name in ("day", "clock"))
    return pd.Series(days, text.index), pd.Series(clocks, text.index)


def _text(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f" and (column.dropna() % 1 == 0).all():
        column = column.map("{:.0f}".format, na_action="ignore")
    return column.astype("str").fillna("").str.strip()


def _in_zone(wall: np.ndarray, zone: str, spelling: str) -> Times:
    return Times(wall, pd.Categorical.from_codes(np.zeros(len(wall), np.int8), [zone]), spelling)


def _from_datetimes(column: pd.Series, spelling: str) -> Times:
    index = pd.DatetimeIndex(column).as_unit("us")
    if index.tz is None:
        return _in_zone(index.to_numpy(), "", spelling)
    return _in_zone(index.tz_convert(None).to_numpy(), "UTC", spelling)


def _by_format(text: pd.Series, date_format: str) -> Times:
    try:
        parsed = pd.to_datetime(text, format=date_format, errors="coerce", utc="%z" in date_format.lower())
    except (ValueError, re.error) as error:
        raise DataError(f"date_format {date_format!r} cannot be used: {error}") from None
    return _from_datetimes(parsed, date_format)


def _from_numbers(values: np.ndarray, unit: str) -> Times:
    values = np.where(np.isfinite(values), values, np.nan)
    known = np.abs(values[~np.isnan(values)])
    typical = np.median(known[:: len(known) // 1000 + 1]) if len(known) else 0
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
    return _in_zone(_from_epochs(values, known), "UTC", "epochs")


def _from_epochs(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Each value's size gives its unit, as vendors change unit within a file. Near 1970 that fails, so one serves."""
    bounds, scales = [1e11, 1e14, 1e17], np.array(list(_MICROSECONDS.values()))
    smallest, largest = np.searchsorted(bounds, [sizes.min(), sizes.max()])
    if smallest != largest:
        each = values * scales[np.searchsorted(bounds, values)]
        modern = (each >= _SECONDS_1980 * 1e6) & (each <= _SECONDS_2100 * 1e6)
        if modern.sum() > 0.9 * len(sizes) and np.nanmin(values) > 0:
            return _instants(np.where(modern, each, np.nan))
    return _instants(values * scales[largest])


def _instants(microseconds: np.ndarray) -> np.ndarray:
    usable = np.abs(microseconds) < 8e15  # within 250 years of 1970
    instants = np.where(usable, microseconds, 0).round().astype(np.int64).view("datetime64[us]")
    instants[~usable] = NAT
    return instants


def _from_digits(values: np.ndarray) -> np.ndarray:
    """Numbers that spell YYYYMMDDhhmmss."""
    day_codes, days = pd.factorize(values // 10**6, use_na_sentinel=False)
    clock_codes, clocks = pd.factorize(values % 10**6, use_na_sentinel=False)
    midnight = np.array([read_day(f"{day:.0f}", "ymd") for day in days], "datetime64[us]")
    since, _ = _read_clocks(pd.Series([f"{clock:06.0f}" for clock in clocks], dtype="str"))
    return midnight[day_codes] + since[clock_codes]


def _from_text(text: pd.Series, table: Table, order: str) -> Times:
    """Years of bars have few distinct dates and times of day, so each is read only once."""
    days, clocks = split_stamps(text)
    since_midnight, zones = _read_clocks(clocks)
    del clocks
    codes, spellings = pd.factorize(days)
    readings = {
        each: np.array([read_day(day, each) for day in spellings], "datetime64[us]")
        for each in (ORDERS if order == "auto" else [order])
    }
    if order == "auto":
        order = _settle_order(readings, days, table)
    return Times(readings[order or "ymd"][codes] + since_midnight, zones, order or "dates")


def _settle_order(readings: dict[str, np.ndarray], days: pd.Series, table: Table) -> str:
    """The one order in which all the dates exist and, failing that, run one way. Empty if it makes no difference."""

    def example(among: np.ndarray) -> tuple[str, str]:
        line = days.drop_duplicates().index[among.argmax()]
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


def _read_clocks(text: pd.Series, apart: bool = False) -> tuple[np.ndarray, pd.Categorical]:
    """The time since midnight and the zone. In a column apart, a blank is not midnight unless all are blank."""
    codes, distinct = pd.factorize(text)
    spellings = list(distinct)
    if apart:  # spreadsheets turn 000500 into 500
        longest = max((len(clock) for clock in spellings if clock.isdigit()), default=0)
        spellings = [clock.zfill(longest + longest % 2) if clock.isdigit() else clock for clock in spellings]
    clocks = [read_clock(clock) if clock or not apart or len(spellings) == 1 else None for clock in spellings]
    since_midnight = np.array([clock and clock[0] for clock in clocks], "timedelta64[us]")
    return since_midnight[codes], pd.Categorical([clock[1] if clock else "" for clock in clocks])[codes]
