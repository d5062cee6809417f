"""Measures how bars are spaced in time: their size, their gaps, and whether they are days."""

from typing import TypeVar

import numpy as np
import pandas as pd

from btprep.errors import DataError, counted

Stamps = TypeVar("Stamps", pd.Timestamp, pd.DatetimeIndex)


def instants(index: pd.DatetimeIndex) -> np.ndarray:
    """Return the times as datetime64, in UTC if they have a zone."""
    return index.asi8.view(f"datetime64[{index.unit}]")


def epoch_seconds(index: pd.DatetimeIndex) -> np.ndarray:
    return (instants(index) - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def bar_size(bars: pd.DataFrame) -> pd.Timedelta:
    """Return the usual step between bars: the commonest, and the shortest of those that tie."""
    if len(bars) < 2:
        raise DataError(f"It takes two bars to tell the bar size, but the data has {len(bars)}.")
    counts = pd.Series(np.abs(np.diff(instants(bars.index)))).value_counts()
    step = counts.index[counts == counts.max()].min()
    # Days differ by an hour where clocks change, and months by days. Any segment of one series must give one answer.
    if pd.Timedelta(days=28) <= step <= pd.Timedelta(days=33):
        return pd.Timedelta(days=30)
    return step.round("D") if step >= pd.Timedelta(hours=23) else step


def are_days(times: np.ndarray | pd.DatetimeIndex) -> bool:
    """Return whether these are the times of bars of a day or more: most lie whole days apart, to within an hour."""
    some = instants(times[:1000]) if isinstance(times, pd.DatetimeIndex) else times[:1000]
    hours = np.diff(np.sort(some)) / np.timedelta64(1, "h")
    hours = hours[hours > 0]
    return bool(np.count_nonzero((hours >= 23) & ((hours + 1) % 24 <= 2)) > len(hours) * 0.6)


def like_last_day(times: Stamps, last: pd.Timestamp | None) -> Stamps:
    """Stamp daily bars as a trader's `last` was: with their local dates, or in UTC as they were up to version 0.2."""
    if last is None or last.tz is None:
        return times if last is None and str(times.tz) == "UTC" else times.tz_localize(None)
    if times.tz is not None or (isinstance(times, pd.DatetimeIndex) and times.empty):
        return times.tz_localize("UTC") if times.tz is None else times
    latest, ahead = times if isinstance(times, pd.Timestamp) else times[-1], pd.Timedelta(hours=13.5)  # as New Zealand
    return (times + ((last.tz_convert(None) - latest + ahead) % pd.Timedelta(days=1) - ahead)).tz_localize("UTC")


def to_starts(ends: pd.DatetimeIndex, size: pd.Timedelta) -> pd.DatetimeIndex:
    """Move times from the bars' ends to their starts. An end such as 09:59:59.999 stands for 10:00."""
    short = size >= pd.Timedelta(minutes=1) and (ends.second == 59).all()
    return ((ends.ceil("min") if short else ends) - size).as_unit("us")


def find_gaps(bars: pd.DataFrame) -> pd.Series:
    """Return the steps that leave out at least one bar, longest first, indexed by the time of the bar before."""
    steps = pd.Series(np.diff(instants(bars.index)), bars.index[:-1])
    return steps[steps > 1.5 * bar_size(bars)].sort_values(ascending=False, kind="stable")


def in_words(length: pd.Timedelta) -> str:
    """Format a length of time, as in "2 days 1 hour"."""
    units = ("day", "hour", "minute", "second", "millisecond", "microsecond")
    return " ".join(counted(count, unit) for count, unit in zip(length.components, units, strict=False) if count)
