"""Makes bars from trades or quotes, and larger bars from smaller ones."""

import numpy as np
import pandas as pd

from btprep.data.bar_rules import COLUMNS
from btprep.data.calendar import bar_size, in_words
from btprep.data.io.options import ReadOptions, ReadReport, find_length, find_zone, option
from btprep.data.names import bookkeeping_role, names_a_total
from btprep.errors import DataError

_LAST_ONLY = "last_only"  # in the attrs of resampled bars: the extra columns that kept only their last values
_MONDAY = pd.Timestamp("1970-01-05")
_HOUR = pd.Timedelta(hours=1)


def resample(rows: pd.DataFrame, ticks: bool, options: ReadOptions, report: ReadReport) -> pd.DataFrame:
    """Merge sorted rows into bars of the size `options.resample`. A time with no rows gets no bar.

    A bar has only the rows from its own start up to the next bar's, so nothing later is in it.
    """
    size = pd.Timedelta(find_length(options.resample))
    starts = _starts(rows.index, size, options.timezone)
    if not ticks and len(rows) > 1:
        if (step := bar_size(rows)) == size:
            return rows
        ends = rows.index + (step - min(step / 2, _HOUR) if step > 23 * _HOUR else step - pd.Timedelta(1, "us"))
        if (across := _starts(ends, size, options.timezone) != starts).any() or step > size:
            raise DataError(
                f"The bar of {in_words(step)} at {rows.index[across.argmax()].isoformat()} does not fit inside one of "
                f"{in_words(size)}. Set resample (--resample) to a size whose bars begin and end where these do."
            )
    how = {name: "sum" if names_a_total(name) else "last" for name in rows}
    starts = starts.as_unit("us").rename("time")
    groups = rows.groupby(starts)
    bars = groups.agg(how | {"open": "first", "high": "max", "low": "min"})
    for name in [name for name in rows if bookkeeping_role(name) == "split"]:
        bars[name] = rows[name].where(rows[name] > 0).groupby(starts).prod(min_count=1).fillna(0)
    if last_only := [name for name in rows if how[name] == "last" and name not in COLUMNS]:
        bars.attrs[_LAST_ONLY] = last_only
    if size >= 24 * _HOUR and bars.index.tz and not options.utc_days:
        bars.index = bars.index.tz_convert(find_zone(options.timezone or "UTC")).tz_localize(None)
    if not ticks and len(bars) > 1 and (counts := groups.size()).iloc[-1] < counts.iloc[:-1].median():
        report.warnings.append(
            f"The last bar, at {bars.index[-1].isoformat()}, may be unfinished: it is made of {counts.iloc[-1]} "
            f"where most have {counts.iloc[:-1].median():.0f}."
        )
    return bars


def require_summed(bars: pd.DataFrame, column: str) -> None:
    """Refuse a column of payments, such as funding, if resampling kept only the last of each bar's."""
    if column in bars.attrs.get(_LAST_ONLY, ()):
        raise DataError(
            f"The market pays funding from the column {column!r}, but resampling kept only its last value in each "
            f"bar. To add the payments up, read the bars with {option('columns', {'funding': column})}, and give the "
            "market funding='funding'."
        )


def look_like_ticks(times: np.ndarray, prices: np.ndarray) -> bool:
    """Return whether lone prices are trades or quotes: within the day, they share times or come at no fixed step."""
    steps = np.abs(np.diff(times[:10_000])).astype(np.int64)
    apart = steps[steps > 0]
    if not len(apart) or np.median(apart) >= _HOUR / pd.Timedelta(1, "us"):
        return False
    shared = np.count_nonzero((steps == 0) & (np.diff(prices[:10_000]) != 0))
    short, usual, long = np.quantile(apart, [0.25, 0.5, 0.75])
    # Bars with gaps are still on a grid of whole minutes, or of their usual step.
    scattered = len(apart) >= 8 and long > 2 * short and np.gcd.reduce(apart) < min(usual / 5, 60e6)
    return bool(shared > max(1, len(steps) / 20) or scattered)


def _starts(times: pd.DatetimeIndex, size: pd.Timedelta, timezone: str) -> pd.DatetimeIndex:
    """Return the start of each time's bar. Bars are counted from a Monday's midnight in the zone, or in UTC."""
    zone = times.tz and find_zone(timezone or "UTC")
    wall = times.tz_convert(zone).tz_localize(None) if zone else times
    since = (wall - _MONDAY) % size
    if not zone or size <= _HOUR:  # which keeps apart the two hours that a change of the clocks gives one name
        return times - since
    return (wall - since).tz_localize(zone, ambiguous=True, nonexistent="shift_forward").tz_convert("UTC")
