"""Cuts bars in two at one moment, so that nothing from after it is in the earlier part."""

import datetime as dt
import numbers
import re
from collections.abc import Mapping
from typing import TypeAlias, TypeVar

import numpy as np
import pandas as pd

from btprep.data.bars import as_bars
from btprep.data.instruments import all_times, as_instruments, count_bars
from btprep.data.io.times import STAMP, read_clock, read_day, read_zone
from btprep.errors import ConfigError, DataError

SomeBars = TypeVar("SomeBars", pd.DataFrame, dict[str, pd.DataFrame])
Date = str | dt.date | np.datetime64
Duration: TypeAlias = dt.timedelta | np.timedelta64 | pd.DateOffset
Cut: TypeAlias = float | Date | Duration

_UNITS = {
    "years": "[yY]|yrs?|years?",
    "months": "M|mo|months?",
    "weeks": "[wW]|weeks?",
    "days": "[dD]|days?",
    "hours": "[hH]|hours?",
    "minutes": "mins?|minutes?",
    "seconds": "s|seconds?",
}


def split(bars: SomeBars, test: Cut = 0.2) -> tuple[SomeBars, SomeBars]:
    """Split bars into an earlier part to train on and a later part to test on.

    Args:
        bars: a DataFrame, or `{symbol: DataFrame}`, whose symbols are all cut at the same moment.
        test: the fraction of the bars to hold out (0 for none), the date on which they start, or how long they last,
            such as "30D" or "6 months".

    Returns:
        The earlier part and the later, each a DataFrame or a dict as `bars` is.

    Example:
        train, test = bp.split(bars, test=0.2)
    """
    return _hold_out(bars, test, "test")


def split_off_validation(bars: SomeBars, validation: Cut) -> tuple[SomeBars, SomeBars | None]:
    """Split off validation bars as `split` does test bars, but return None for none, as `fit` takes them."""
    training, held_out = _hold_out(bars, validation, "validation")
    return training, held_out if count_bars(held_out) else None


def split_at(bars: SomeBars, date: Date) -> tuple[SomeBars, SomeBars]:
    """Return the bars before a date, and those from it on. Either may be empty.

    A date with no zone is read in the bars' zone. If the bars have none, the date's own zone is ignored.
    """
    bars = _checked(bars)
    moment = _read_date(date) if isinstance(date, str) else date
    if not _is_date(moment):
        raise ConfigError(f"{date!r} is not a date that can be read in only one way. Write it as 2024-03-31.")
    return _cut(bars, _moment(moment, _all_times(bars)))


def read_cut(given: Cut) -> Cut:
    """Parse text as the date, fraction or duration that it spells. Anything else stays as it is."""
    if not isinstance(given, str):
        return given
    readings = (read(given.strip()) for read in (_read_date, read_fraction, read_duration))
    return next((cut for cut in readings if cut is not None), given)


def read_fraction(text: str) -> float | None:
    number = re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(%?)", text)
    return float(number[1]) / (100 if number[2] else 1) if number else None


def read_duration(text: str) -> pd.DateOffset | None:
    for unit, spellings in _UNITS.items():
        if length := re.fullmatch(rf"(\d{{1,6}}) ?(?:{spellings})", text):
            return pd.DateOffset(**{unit: int(length[1])})
    return None


def _hold_out(bars: SomeBars, given: Cut, name: str) -> tuple[SomeBars, SomeBars]:
    """Split the bars as `split` does. `name` is what messages call the later part."""
    bars, cut = _checked(bars), read_cut(given)
    times = _all_times(bars)
    if isinstance(cut, Duration):
        count = _count_before_last(times, cut)
    elif _is_date(cut):
        count = int((times < _moment(cut, times)).sum())
    elif isinstance(cut, numbers.Real) and 0 <= float(cut) < 1:
        if cut == 0:
            return _cut(bars, None)
        count = len(times) - max(1, round(len(times) * float(cut)))
    else:
        raise ConfigError(
            f"{name} cannot be {given!r}. Give a fraction below 1 such as 0.2, a date such as 2024-03-31, "
            "or a duration such as 30D, 6M or 12h."
        )
    if not 0 < count < len(times):
        raise DataError(
            f"{name}={given} leaves no bars to {'test' if count else 'train'} on: the data has {len(times):,}, from "
            f"{times[0].isoformat()} to {times[-1].isoformat()}. Choose a cut between those, or 0 for no {name}."
        )
    return _cut(bars, times[count])


def _checked(bars: SomeBars) -> SomeBars:
    return as_instruments(bars) if isinstance(bars, Mapping) else as_bars(bars)


def _all_times(bars: SomeBars) -> pd.DatetimeIndex:
    times = all_times(bars.values() if isinstance(bars, dict) else [bars])
    if not len(times):
        raise DataError("There are no bars to split.")
    return times


def _cut(bars: SomeBars, moment: pd.Timestamp | None) -> tuple[SomeBars, SomeBars]:
    if isinstance(bars, dict):
        pairs = {symbol: _cut(frame, moment) for symbol, frame in bars.items()}
        return {symbol: pair[0] for symbol, pair in pairs.items()}, {symbol: pair[1] for symbol, pair in pairs.items()}
    count = len(bars) if moment is None else np.count_nonzero(bars.index < moment)
    return bars.iloc[:count], bars.iloc[count:]


def _count_before_last(times: pd.DatetimeIndex, length: Duration) -> int:
    try:
        return int((times <= times[-1] - length).sum())
    except (OverflowError, ValueError):  # longer than the calendar
        return 0


def _is_date(value: object) -> bool:
    return isinstance(value, dt.date | np.datetime64) and not pd.isna(value)


def _moment(date: object, times: pd.DatetimeIndex) -> pd.Timestamp:
    """Convert a date to a timestamp that can be compared with `times`."""
    moment = pd.Timestamp(date)
    return moment.tz_convert(times.tz) if moment.tz and times.tz else moment.tz_localize(times.tz)


def _read_date(text: str) -> pd.Timestamp | None:
    """Parse a date, or give None unless it can be read in exactly one way."""
    stamp = re.match(STAMP, f"{text}-01" if re.fullmatch(r"\d{4}", text) else text.strip())
    day = read_day(stamp["day"], "") if stamp else None
    clock = read_clock(stamp["clock"] or "") if stamp else None
    if not day or clock is None or (clock[1] and not read_zone(clock[1])):
        return None
    wall = pd.Timestamp(day) + pd.Timedelta(microseconds=clock[0])
    return wall.tz_localize(read_zone(clock[1]), ambiguous=True, nonexistent="shift_forward")
