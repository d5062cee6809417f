"""When bars happen: their size and their gaps, and the weekly calendar of their market.

A calendar is learnt from an instrument's times, or written out by the user as trading hours. A learnt one tells a hole
in a feed from a closed market, and how much of a year some bars stand for.
"""

import datetime as dt
import functools
from collections import Counter
from collections.abc import Iterable
from typing import Self, TypeVar

import numpy as np
import pandas as pd
from dateutil.easter import easter

from btprep._runtime.settings import Settings
from btprep.errors import DataError, counted

MINUTE, HOUR, DAY, WEEK = 60, 3_600, 86_400, 604_800
YEAR = 365.25 * DAY
MONDAY = 4 * DAY  # the first Monday, in epoch seconds
GAP = 1.5  # bars from one start to the next, beyond which at least one is left out
USUALLY = 0.75  # the fraction of weeks that makes a session, and of a day's bars that makes a full day
CLOCKS_CHANGE = 3, 4, 9, 10, 11  # the months in which clocks change

_MINUTES = WEEK // MINUTE
_WEEKEND = (4 * DAY + 17 * HOUR) // MINUTE  # the earliest minute of the week at which a weekend begins
_MID_WEEKEND = 5.25 * DAY, 6.5 * DAY  # into the week: a market with weekends is closed then, in any zone
_SHORTEST_BREAK = 3 * HOUR  # less may be a lull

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
    return steps[steps > GAP * bar_size(bars)].sort_values(ascending=False, kind="stable")


def in_words(length: pd.Timedelta) -> str:
    """Format a length of time, as in "2 days 1 hour"."""
    units = ("day", "hour", "minute", "second", "millisecond", "microsecond")
    return " ".join(counted(count, unit) for count, unit in zip(length.components, units, strict=False) if count)


class TradingCalendar(Settings):
    """The times of the week and the days of the year at which an instrument has bars. Runs save these fields."""

    sessions: tuple[tuple[int, int], ...]
    """Spans that had bars in most weeks, in minutes from the start of Monday."""
    holidays: tuple[str, ...] = ()
    """Rules for days that mostly had few bars or none, as `_holiday_rules` spells them."""
    usual_hole: int = 0
    """The most bars that are routinely left out, as a thin market's are when nothing trades."""

    @classmethod
    def of(cls, times: np.ndarray, size: float) -> Self:
        """Learn a calendar from the rising start `times` of bars that last `size`, both in seconds."""
        gaps, starts, ends = _runs(times, GAP * size, size)
        calendar = cls(sessions=_sessions(starts, ends, _WEEKEND))
        if len(gaps) and not calendar._always_open:
            calendar = cls(sessions=calendar.sessions, holidays=calendar._holidays_in(starts, ends, size))
        holes = calendar.missing(times[gaps], times[gaps + 1], size)
        holes = holes[holes > 0]
        if len(holes) < max(5, (ends[-1] - starts[0]) / WEEK):
            return calendar
        return calendar.model_copy(update={"usual_hole": int(np.percentile(holes, 99))})

    @classmethod
    def weekly(cls, weekdays: Iterable[int], start: int, end: int) -> Self:
        """Make the calendar of one session on each of these weekdays, in minutes from that day's midnight."""
        spans = [(day * DAY // MINUTE + start, day * DAY // MINUTE + end) for day in weekdays]
        wrapped = [(0, end - _MINUTES) for _, end in spans if end > _MINUTES]  # Sunday's may run into Monday
        return cls(sessions=tuple(sorted((start, min(end, _MINUTES)) for start, end in spans + wrapped)))

    def spans(self, first: float, last: float, zone: dt.tzinfo) -> list[list[float]]:
        """List the start and end of each session in the weeks from `first` to `last`, by the clocks of the zone."""
        weeks = range(int(first - MONDAY) // WEEK, int(last - MONDAY) // WEEK + 1)
        starts = [dt.datetime(1970, 1, 5, tzinfo=zone) + dt.timedelta(weeks=week) for week in weeks]
        return [[(day + dt.timedelta(minutes=x)).timestamp() for x in span] for day in starts for span in self.sessions]

    def missing(self, before: np.ndarray, after: np.ndarray, size: float) -> np.ndarray:
        """Count the bars missing between each bar that starts at `before` and the next, which starts at `after`.

        In UTC, sessions move by an hour when local clocks change. So each gap is also read an hour earlier and later.
        """
        start, shifts = before + size, np.array([[0], [HOUR], [-HOUR]])
        readings = self.open_between(start + shifts, after + shifts)
        fits = np.minimum(*(self.open_between(x + shifts, x + shifts + size) for x in (before, after))) >= size / 2
        lost = np.where(fits | ~fits.any(axis=0), readings, np.inf).min(axis=0)
        for at in np.flatnonzero(lost >= size / 2) if not self._always_open else ():
            lost[at] -= self._on_holidays(start[at], after[at])
            if lost[at] <= HOUR and after[at] - start[at] > DAY and _date(start[at] // DAY).month in CLOCKS_CHANGE:
                lost[at] = 0  # a weekend that gained an hour
        counts = np.floor(lost / size + 0.5).astype(int)
        return np.where(counts > self.usual_hole, counts, 0)

    @property
    def _always_open(self) -> bool:
        return self.sessions == ((0, _MINUTES),)

    def open_between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """Return the seconds of sessions from each `start` to its `end`."""
        so_far = _open_so_far(self.sessions)
        weeks, seconds = np.divmod(np.array([start, end]) - MONDAY, WEEK)
        within = np.interp(seconds, np.arange(_MINUTES + 1) * MINUTE, so_far)
        return (weeks[1] - weeks[0]) * so_far[-1] + within[1] - within[0]

    def _on_holidays(self, start: float, end: float) -> float:
        """Return the seconds of sessions in a gap that fall on holidays."""
        days = range(int(start // DAY), int(end // DAY) + 1) if self.holidays else ()
        closed = np.array([day for day in days if not _holiday_rules(day).isdisjoint(self.holidays)]) * DAY
        return self.open_between(np.maximum(closed, start), np.minimum(closed + DAY, end)).sum()

    def _holidays_in(self, starts: np.ndarray, ends: np.ndarray, size: float) -> tuple[str, ...]:
        """Return the rules whose days mostly lacked bars, in these unbroken runs of bars."""
        days = np.arange(np.ceil(starts[0] / DAY), ends[-1] // DAY).astype(int)
        edges, covered = np.ravel([starts, ends], "F"), np.repeat(np.r_[0, np.cumsum(ends - starts)], 2)[1:-1]
        found = np.interp(days * DAY + DAY, edges, covered) - np.interp(days * DAY, edges, covered)
        due = self.open_between(days * DAY, days * DAY + DAY)
        short = (found < USUALLY * due) & (due - found >= size / 2)
        if not short.any():
            return ()
        closed = Counter(rule for day in days[short] for rule in _holiday_rules(day))
        met = Counter(rule for day in days[due >= size / 2] for rule in _holiday_rules(day))
        return tuple(sorted(name for name, count in closed.items() if count > met[name] / 2))


def years_spanned(times: pd.DatetimeIndex) -> float:
    """Return the years from the first time to the last, or NaN if there are not two.

    Bars within the day are counted in the market's own time. So five sessions are a whole week, though they span only
    four days and a bit.
    """
    seconds = epoch_seconds(times)
    if not (span := seconds[-1] - seconds[0]):
        return np.nan
    size = bar_size(pd.DataFrame(index=times)).total_seconds()
    breaks, starts, ends = _runs(seconds, size + _SHORTEST_BREAK, size)
    in_weekend = (np.searchsorted(_MID_WEEKEND, (seconds - MONDAY) % WEEK, "right") == 1).any()
    never_closes = not len(breaks) and (in_weekend or span <= 4.5 * DAY)
    if span < DAY or size >= DAY or never_closes or not (sessions := _sessions(starts, ends, 5 * DAY // MINUTE)):
        return span / YEAR
    weeks = TradingCalendar(sessions=sessions).open_between(seconds[0], seconds[-1]) / _open_so_far(sessions)[-1]
    return float(weeks * WEEK or span) / YEAR


def _runs(times: np.ndarray, longest_step: float, size: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows that a longer step follows, and the starts and ends of the unbroken runs of bars."""
    (gaps,) = np.nonzero(np.diff(times) > longest_step)
    return gaps, times[np.r_[0, gaps + 1]], times[np.r_[gaps, -1]] + size


def _sessions(starts: np.ndarray, ends: np.ndarray, weekend: int) -> tuple[tuple[int, int], ...]:
    """Return the spans of the week that these unbroken runs of bars usually cover.

    With under a week of bars, an unseen weekday is like the others, and what is unseen from the minute `weekend` on is
    closed.
    """
    covered, passed = _visits(starts, ends), _visits(starts[:1], ends[-1:])
    by_day = [np.tile(x.reshape(7, -1).sum(axis=0), 7) for x in (covered, passed)]
    likely = ((by_day[0] > 0) | (by_day[1] == 0)) & (np.arange(_MINUTES) < weekend)
    usual = np.where(passed > 0, covered >= USUALLY * passed, likely)
    edges = np.flatnonzero(np.diff(np.r_[False, usual, False])).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _visits(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Count how often each minute of the week lies within these spans."""

    def since_the_epoch(minutes: np.ndarray) -> np.ndarray:
        weeks, rest = np.divmod(minutes.astype(np.int64), _MINUTES)
        return weeks.sum() + len(rest) - np.cumsum(np.bincount(rest, minlength=_MINUTES))

    return since_the_epoch(np.ceil((ends - MONDAY) / MINUTE)) - since_the_epoch((starts - MONDAY) // MINUTE)


@functools.lru_cache(maxsize=64)
def _open_so_far(sessions: tuple[tuple[int, int], ...]) -> np.ndarray:
    """Return the seconds of sessions from the start of the week to each of its minutes."""
    seconds = np.zeros(_MINUTES + 1)
    for start, end in sessions:
        seconds[start + 1 : end + 1] = MINUTE
    return np.cumsum(seconds)


@functools.lru_cache(maxsize=65_536)
def _holiday_rules(day: int) -> frozenset[str]:
    """List the rules by which a holiday could fall on this day since the epoch."""
    date = _date(day)
    weekday, one = date.weekday(), dt.timedelta(1)
    kept_for = {0: [date, date - one], 4: [date, date + one]}.get(weekday, [date])  # a weekend's is moved
    names = {f"day {x.day} of month {x.month}" for x in kept_for}
    names.add(f"weekday {weekday} number {(date.day + 6) // 7} of month {date.month}")
    if (date + 7 * one).month != date.month:
        names.add(f"last weekday {weekday} of month {date.month}")
    if -3 <= (offset := (date - easter(date.year)).days) <= 60:
        names.add(f"easter {offset:+}")
    return frozenset(names)


def _date(day: float) -> dt.date:
    return dt.date(1970, 1, 1) + dt.timedelta(int(day))
