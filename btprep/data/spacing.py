"""How bars are spaced in time."""

import numpy as np
import pandas as pd

from btprep.errors import DataError, counted


def instants(index: pd.DatetimeIndex) -> np.ndarray:
    """The times as datetime64, in UTC if they have a zone."""
    return index.asi8.view(f"datetime64[{index.unit}]")


def epoch_seconds(index: pd.DatetimeIndex) -> np.ndarray:
    return (instants(index) - np.datetime64(0, "s")) / np.timedelta64(1, "s")


def bar_size(bars: pd.DataFrame) -> pd.Timedelta:
    """The usual step between bars: the commonest, and the shortest of those that tie."""
    if len(bars) < 2:
        raise DataError(f"It takes two bars to tell the bar size, but the data has {len(bars)}.")
    counts = pd.Series(np.abs(np.diff(instants(bars.index)))).value_counts()
    step = counts.index[counts == counts.max()].min()
    # Days differ by an hour where clocks change, and months by days. Any segment of one series must give one answer.
    if pd.Timedelta(days=28) <= step <= pd.Timedelta(days=33):
        return pd.Timedelta(days=30)
    return step.round("D") if step >= pd.Timedelta(hours=23) else step


def find_gaps(bars: pd.DataFrame) -> pd.Series:
    """The steps that leave out at least one bar, longest first, indexed by the time of the bar before."""
    steps = pd.Series(np.diff(instants(bars.index)), bars.index[:-1])
    return steps[steps > 1.5 * bar_size(bars)].sort_values(ascending=False, kind="stable")


def in_words(length: pd.Timedelta) -> str:
    """Format a length of time, as in "2 days 1 hour"."""
    units = ("day", "hour", "minute", "second", "millisecond", "microsecond")
    return " ".join(counted(count, unit) for count, unit in zip(length.components, units, strict=False) if count)
