"""The rules of a market's trading hours, by the clock alone. Times are epoch seconds, or as written with no zone."""

import re
from datetime import UTC, tzinfo
from functools import lru_cache
from typing import NamedTuple
from zoneinfo import ZoneInfo

import numpy as np

from btprep.data.calendar import DAY, MINUTE, TradingCalendar
from btprep.errors import ConfigError, DataError

DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
MARGIN_DAYS = 8  # hours that do not end within a week never do

_DAY, _CLOCK = "|".join(DAYS), r"(?:[01]?\d|2[0-3]):[0-5]\d"
_SESSION = re.compile(rf"(?:({_DAY})(?:-({_DAY}))? +)?({_CLOCK})-({_CLOCK}|24:00)(?: +(\S+))?", re.IGNORECASE)


class Session(NamedTuple):
    """One entry of a market's hours: a weekly calendar, and the zone whose clocks it follows."""

    calendar: TradingCalendar
    zone: tzinfo | None


def read_session(text: str) -> Session:
    """Parse hours such as "Mon-Fri 08:00-16:30 Europe/London". An end that is not after the start is the next day's."""
    if not (found := _SESSION.fullmatch(text.strip())):
        raise ConfigError(f'The hours {text!r} cannot be read. Write them as "Mon-Fri 08:00-16:30 Europe/London".')
    first, last = (DAYS.index(day.lower()) for day in (found[1] or "mon", found[2] or found[1] or "sun"))
    start, end = (60 * int(clock[:-3]) + int(clock[-2:]) for clock in found.group(3, 4))
    try:
        zone = ZoneInfo(found[5]) if found[5] else None
    except (LookupError, ValueError, OSError):
        raise ConfigError(f"There is no time zone {found[5]!r}. Use a name such as America/New_York or UTC.") from None
    weekdays = [(first + n) % 7 for n in range((last - first) % 7 + 1)]
    return Session(TradingCalendar.weekly(weekdays, start, end if end > start else end + DAY // MINUTE), zone)


def check_zones(hours: tuple[str, ...], zoned: bool) -> None:
    """Refuse hours with a zone for bars with none, and the other way round."""
    for text in hours:
        if zoned and not read_session(text).zone:
            raise DataError(f'The bars\' times have a zone, so the hours need one too, as in "{text} UTC".')
        if not zoned and read_session(text).zone:
            raise DataError(
                f"The hours {text!r} have a time zone, but the bars' times have none. Say which zone they were "
                'written in, with the reading option timezone, as in timezone = "UTC".'
            )


def may_hold(hours: tuple[str, ...], times: np.ndarray, bar_seconds: float) -> np.ndarray:
    """Return whether a position may be chosen at the close of the bars that start at the rising `times`."""
    opening, until = holding_spans(hours, times[0], times[-1], bar_seconds)
    return times < until[np.searchsorted(opening, times, side="right") - 1]


def holding_spans(hours: tuple[str, ...], first: float, last: float, bar_seconds: float) -> tuple[np.ndarray, ...]:
    """Return the spans [from, until) in which a bar must start for a position to be chosen at its close.

    The position is bought at the next open and can be sold at the one after, and both must fall within the hours.
    """
    opening, closing = _intervals(hours, int(first // DAY), int(last // DAY))
    return opening, closing - 2 * bar_seconds


def ends(hours: tuple[str, ...], times: np.ndarray) -> np.ndarray:
    """Return when the hours around each of the rising `times` end. Outside the hours, that is in the past."""
    opening, closing = _intervals(hours, int(times[0] // DAY), int(times[-1] // DAY))
    return closing[np.searchsorted(opening, times, side="right") - 1]


@lru_cache(maxsize=16)
def _intervals(hours: tuple[str, ...], first_day: int, last_day: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and ends of trading around these days, with sessions that touch or overlap made one."""
    first, last = (first_day - MARGIN_DAYS) * DAY, (last_day + MARGIN_DAYS) * DAY
    sessions = sorted(span for x in map(read_session, hours) for span in x.calendar.spans(first, last, x.zone or UTC))
    merged = [[-np.inf, -np.inf]]
    for start, end in sessions:
        if start > merged[-1][1]:
            merged.append([start, end])
        merged[-1][1] = max(merged[-1][1], end)
    opening, closing = np.array(merged).T.copy()
    return opening, closing
