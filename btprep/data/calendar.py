"""How much of a year some bars stand for, when the market is closed at night or at weekends."""

import numpy as np
import pandas as pd

from btprep.data.spacing import bar_size, epoch_seconds

MINUTE, DAY = 60, 86_400
WEEK, YEAR = 7 * DAY, 365.25 * DAY
MONDAY = 4 * DAY  # after the epoch
WEEKEND = 5.25 * DAY, 6.5 * DAY  # into the week: a market with weekends is closed then, in any zone
SHORTEST_BREAK = 1 / 8  # of a day. Less may be a lull.


def years_spanned(times: pd.DatetimeIndex) -> float:
    """The years from the first time to the last, or NaN if there are not two.

    Bars within the day are counted in the market's own time. So five sessions are a whole week, though they span only
    four days and a bit.
    """
    seconds = epoch_seconds(times) - MONDAY
    if not (span := seconds[-1] - seconds[0]):
        return np.nan
    size = max(bar_size(pd.DataFrame(index=times)).total_seconds(), MINUTE)
    if span < DAY or size >= DAY or DAY % size:
        return span / YEAR
    open_slots = _weekly_hours(seconds, int(size))
    open_so_far, edges = np.r_[0, np.cumsum(open_slots)], size * np.arange(len(open_slots) + 1)
    weeks, within = np.divmod(seconds[[0, -1]], WEEK)
    first, last = weeks + np.interp(within, edges, open_so_far / open_so_far[-1])
    return (last - first) * WEEK / YEAR


def _weekly_hours(seconds: np.ndarray, size: int) -> np.ndarray:
    """Whether the market is open in each slot of the week. Slots that the times never reach are like their others."""
    slots, count = (seconds // size).astype(int), WEEK // size
    seen = np.bincount(slots % count, minlength=count) > 0
    starts = size * np.arange(count)
    reached = (np.arange(count) - slots[0]) % count <= slots[-1] - slots[0]
    daily = seen.reshape(7, -1).any(axis=0)
    has_weekends = not seen[(starts >= WEEKEND[0]) & (starts < WEEKEND[1])].any() and (
        daily.mean() < 1 - SHORTEST_BREAK or seconds[-1] - seconds[0] > 4.5 * DAY
    )
    return np.where(reached, seen, np.tile(daily, 7) & ~(has_weekends & (starts >= 5 * DAY)))
