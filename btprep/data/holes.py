"""When an instrument has bars, learnt from its times, so that a hole in a feed can be told from a closed market."""

import datetime as dt
import functools
from collections import Counter
from typing import Self

import numpy as np
from dateutil.easter import easter

from btprep._runtime.settings import Settings

MINUTE, HOUR, DAY, WEEK = 60, 3_600, 86_400, 604_800
MONDAY = 4 * DAY  # the first, in epoch seconds
GAP = 1.5  # bars from one start to the next, beyond which at least one is left out
USUALLY = 0.75  # of weeks, or of a day's bars
CLOCKS_CHANGE = 3, 4, 9, 10, 11  # the months in which they do

_MINUTES = WEEK // MINUTE
_WEEKEND = (4 * DAY + 17 * HOUR) // MINUTE  # the earliest that one begins


class TradingCalendar(Settings):
    """The times of the week and the days of the year at which an instrument has bars. Runs hold it by these names."""

    sessions: tuple[tuple[int, int], ...]
    """Spans that had bars in most weeks, in minutes from the start of Monday."""
    holidays: tuple[str, ...] = ()
    """Rules for days that mostly had few bars or none, as `_names_of` spells them."""
    usual_hole: int = 0
    """The most bars that are routinely left out, as a thin market's are when nothing trades."""

    @classmethod
    def of(cls, times: np.ndarray, size: float) -> Self:
        """Learn it from the rising start `times` of bars that last `size`, both in seconds."""
        (gaps,) = np.nonzero(np.diff(times) > GAP * size)
        starts, ends = times[np.r_[0, gaps + 1]], times[np.r_[gaps, -1]] + size
        calendar = cls(sessions=_sessions(starts, ends))
        if len(gaps) and not calendar._always_open:
            calendar = cls(sessions=calendar.sessions, holidays=calendar._holidays_in(starts, ends, size))
        holes = calendar.missing(times[gaps], times[gaps + 1], size)
        holes = holes[holes > 0]
        if len(holes) < max(5, (ends[-1] - starts[0]) / WEEK):
            return calendar
        return calendar.model_copy(update={"usual_hole": int(np.percentile(holes, 99))})

    def missing(self, before: np.ndarray, after: np.ndarray, size: float) -> np.ndarray:
        """How many bars are missing between each bar that starts at `before` and the next, which starts at `after`.

        In UTC, sessions move by an hour when local clocks change. So each gap is also read an hour earlier and later.
        """
        start, shifts = before + size, np.array([[0], [HOUR], [-HOUR]])
        readings = self._open_between(start + shifts, after + shifts)
        fits = np.minimum(*(self._open_between(x + shifts, x + shifts + size) for x in (before, after))) >= size / 2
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

    def _open_between(self, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        """The seconds of sessions from each `start` to its `end`."""
        so_far = _open_so_far(self.sessions)
        weeks, seconds = np.divmod(np.array([start, end]) - MONDAY, WEEK)
        within = np.interp(seconds, np.arange(_MINUTES + 1) * MINUTE, so_far)
        return (weeks[1] - weeks[0]) * so_far[-1] + within[1] - within[0]

    def _on_holidays(self, start: float, end: float) -> float:
        """The seconds of sessions in a gap that fall on holidays."""
        days = range(int(start // DAY), int(end // DAY) + 1) if self.holidays else ()
        closed = np.array([day for day in days if not _names_of(day).isdisjoint(self.holidays)]) * DAY
        return self._open_between(np.maximum(closed, start), np.minimum(closed + DAY, end)).sum()

    def _holidays_in(self, starts: np.ndarray, ends: np.ndarray, size: float) -> tuple[str, ...]:
        days = np.arange(np.ceil(starts[0] / DAY), ends[-1] // DAY).astype(int)
        edges, covered = np.ravel([starts, ends], "F"), np.repeat(np.r_[0, np.cumsum(ends - starts)], 2)[1:-1]
        found = np.interp(days * DAY + DAY, edges, covered) - np.interp(days * DAY, edges, covered)
        due = self._open_between(days * DAY, days * DAY + DAY)
        short = (found < USUALLY * due) & (due - found >= size / 2)
        if not short.any():
            return ()
        closed, met = (Counter(x for day in days[some] for x in _names_of(day)) for some in (short, due >= size / 2))
        return tuple(sorted(name for name, count in closed.items() if count > met[name] / 2))


def _sessions(starts: np.ndarray, ends: np.ndarray) -> tuple[tuple[int, int], ...]:
    """The spans of the week that these unbroken runs of bars usually cover."""
    covered, passed = _visits(starts, ends), _visits(starts[:1], ends[-1:])
    # With under a week of bars, an unseen weekday is like the others, and an unseen weekend is closed.
    by_day = [np.tile(x.reshape(7, -1).sum(axis=0), 7) for x in (covered, passed)]
    likely = (by_day[0] >= USUALLY * by_day[1]) & (np.arange(_MINUTES) < _WEEKEND)
    usual = np.where(passed > 0, covered >= USUALLY * passed, likely)
    edges = np.flatnonzero(np.diff(np.r_[False, usual, False])).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def _visits(starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """How often each minute of the week lies within these spans."""

    def since_the_epoch(minutes: np.ndarray) -> np.ndarray:
        weeks, rest = np.divmod(minutes.astype(np.int64), _MINUTES)
        return weeks.sum() + len(rest) - np.cumsum(np.bincount(rest, minlength=_MINUTES))

    return since_the_epoch(np.ceil((ends - MONDAY) / MINUTE)) - since_the_epoch((starts - MONDAY) // MINUTE)


@functools.lru_cache(maxsize=64)
def _open_so_far(sessions: tuple[tuple[int, int], ...]) -> np.ndarray:
    """The seconds of sessions from the start of the week to each of its minutes."""
    seconds = np.zeros(_MINUTES + 1)
    for start, end in sessions:
        seconds[start + 1 : end + 1] = MINUTE
    return np.cumsum(seconds)


@functools.lru_cache(maxsize=16_384)
def _names_of(day: int) -> frozenset[str]:
    """The rules by which a holiday could fall on this day since the epoch."""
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
