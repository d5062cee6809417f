"""Layers that read the time, in epoch seconds. Weeks begin on Monday.

They go by the bars' own clock, which is UTC if the bars have a zone, or else by the local clock of their `zone`.
"""

import bisect
import functools
import math
import re
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

import numpy as np
import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.banks import Result, Rolling
from btprep.layers.base import CausalLayer, State, Step, register, stateful
from btprep.layers.maths import smoothing
from btprep.layers.maths.guards import constant, divide
from btprep.layers.maths.shapes import Size, previous

HOUR, DAY = 3_600, 86_400
YEAR = 365.25 * DAY
MONDAY = -3 * DAY  # the epoch was a Thursday
MIN_SPACING = 0.9  # of a bar: daily ones are 23 hours apart when the clocks change
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
FIRST_DAY, LAST_DAY = -25_567, 47_482  # 1900 and 2100. Outside them a zone's clocks are taken not to change.
UNITS = {"s": 1, "min": 60, "h": HOUR, "d": DAY, "w": 7 * DAY}


class Clock(NamedTuple):
    """A zone's UTC offsets over time, as a table. It becomes part of a graph, so an export needs no zone database."""

    starts: np.ndarray  # of each run of time with one offset, in epoch seconds
    offsets: np.ndarray  # from UTC, in seconds

    def local(self, time: tf.Tensor, backwards: bool = True) -> tf.Tensor:
        """Convert to local time. Unless it may go `backwards`, the clock stands still through a repeated hour."""
        if len(self.starts) == 1:
            return time + self.offsets[0]
        starts = tf.constant(self.starts[None, 1:], time.dtype)
        run = tf.reshape(tf.searchsorted(starts, tf.reshape(tf.stop_gradient(time), [1, -1]), "right"), tf.shape(time))
        local = time + tf.gather(tf.constant(self.offsets, time.dtype), run)
        reached = self.starts + np.roll(self.offsets, 1) - 1
        return local if backwards else tf.maximum(local, tf.gather(tf.constant(reached, time.dtype), run))


class Clocked(CausalLayer):
    """A layer that goes by the local clock of a `zone`, such as "America/New_York", if it is given one."""

    def _set_zone(self, zone: str | None) -> None:
        try:
            if zone is not None:
                ZoneInfo(zone)
        except (LookupError, ValueError, OSError, TypeError):
            raise arguments.refusal(self, "zone", zone, 'a time zone such as "America/New_York" or "UTC"') from None
        self.zone = zone


class Cycle(Clocked):
    """The base of layers that encode the time as a point on a circle."""

    columns = ("time",)
    parts = ("sin", "cos")
    _cycle: int  # in seconds

    def __init__(self, zone: str | None = None, **kwargs: Any) -> None:
        """Set the clock.

        Args:
            zone: a time zone's name, such as "Europe/London". The default is the bars' own clock.
        """
        super().__init__(**kwargs)
        self._set_zone(zone)

    def step(self, x: tf.Tensor, state: State) -> Step:
        time = _clock_of(self.zone).local(tf.cast(x, self.compute_dtype))
        angle = (time - MONDAY - self._cycle * _whole_spans(time, self._cycle)) * (2 * math.pi / self._cycle)
        return tf.concat([tf.sin(angle), tf.cos(angle)], axis=2), state


@register("time_of_day")
class TimeOfDay(Cycle):
    """The time as a point on a circle that turns once a day, on the local clock of `zone` if that is given.

    In an expression it is `time_of_day(zone=None)`, with the parts `.sin` and `.cos`. It reads time.
    """

    _cycle = DAY


@register("time_of_week")
class TimeOfWeek(Cycle):
    """The time as a point on a circle that turns once a week, on the local clock of `zone` if that is given.

    In an expression it is `time_of_week(zone=None)`, with the parts `.sin` and `.cos`. It reads time.
    """

    _cycle = 7 * DAY


@register("bars_per_year")
class BarsPerYear(CausalLayer):
    """How many bars a year has, going by all the bars so far. Nights, weekends and holidays count once seen.

    In an expression it is `bars_per_year()`. It reads time.
    """

    columns = ("time",)

    @property
    def warmup(self) -> int:
        return 1

    @property
    def lookback(self) -> float:
        return math.inf

    def initial_state(self, batch_size: Size) -> State:
        zeros = self._zeros(batch_size, width=1)
        return zeros, zeros

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        seen, first = state
        first, counts = tf.where(seen > 0, first, x[:, :1]), seen + tf.cumsum(tf.ones_like(x), axis=1)
        return divide(YEAR * (counts - 1), x - first), (counts[:, -1:], first)


@register("timeframe")
class HigherTimeframe(Clocked, Rolling):
    """The latest completed bar of length `span`, such as "1h", made from bars of length `bar`, such as "5min".

    It is complete at the close of its last bar or, if that bar is missing, when a later one comes. Spans are counted
    from `offset` after the midnight that begins Monday, on the local clock of `zone`: days that end at 17:00 in New
    York are `HigherTimeframe("1d", "1h", zone="America/New_York", offset="17h")`.

    In an expression it is `timeframe(span, bar, zone=None, offset=None)`, with the parts `.open`, `.high`, `.low`,
    `.close` and `.volume`. It reads open, high, low, close, volume and time.

    Args:
        span: the length of the larger bar, in s, min, h, d or w.
        bar: the length of the bars that come in.
        zone: a time zone's name. The default is the bars' own clock.
        offset: a length of time, which may be negative. The default is none.
    """

    columns = ("open", "high", "low", "close", "volume", "time")
    parts = ("open", "high", "low", "close", "volume")
    _is_channelwise = False

    def __init__(self, span: str, bar: str, zone: str | None = None, offset: str | None = None, **kwargs: Any) -> None:
        long, short = _seconds(self, "span", span), _seconds(self, "bar", bar)
        if long % short or not 2 <= long // short <= arguments.MAX_PERIOD:
            raise arguments.refusal(self, "span", span, f"from 2 to {arguments.MAX_PERIOD:,} whole bars of {bar}")
        super().__init__(period=long // short, **kwargs)
        self._set_zone(zone)
        self.span, self.bar, self.offset, self._bar_seconds = span, bar, offset, short
        self._shift = 0 if offset is None else _seconds(self, "offset", offset, signed=True)
        self._extra_bars = -(-HOUR // short) if zone and long > HOUR else 0  # in a span when the clocks go back
        self._needs = f"times that are at least one bar of {bar} apart"

    def reach(self, period: int) -> int:
        return 2 * period - 2 + self._extra_bars  # the span in progress, and the whole one before it

    def _spans(self, time: tf.Tensor, seconds: int) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the index of the span in which each bar starts, and of the span in which the next bar would."""
        clock, bar = _clock_of(self.zone), self._bar_seconds
        if HOUR % seconds == 0:  # an hour that is repeated has spans of its own
            clock = clock._replace(offsets=clock.offsets % seconds)
        start = clock.local(time, backwards=False)
        end = start + bar if bar >= DAY else clock.local(time + bar, backwards=False)
        return _whole_spans(start - self._shift, seconds), _whole_spans(end - self._shift, seconds)

    def compute(self, x: tf.Tensor, period: int) -> Result:
        open_, high, low, close, volume, time = tf.split(x, 6, axis=2)
        advance = time - previous(time, time[:, :1])
        spans, next_spans = self._spans(time, period * self._bar_seconds)
        # The copies that fill the first window share one time, and must not add to the first span's volume.
        begins = tf.not_equal(spans, previous(spans, spans[:, :1])) | tf.equal(advance, 0)
        firsts, lasts = smoothing.latest(begins), smoothing.latest(next_spans > spans)

        longest = period + self._extra_bars
        extremes = smoothing.within_runs(tf.maximum, tf.concat([high, -low], axis=2), firsts, longest)
        total = smoothing.within_runs(tf.add, volume, firsts, longest)
        so_far = tf.concat([_rows(open_, firsts), extremes[..., :1], -extremes[..., 1:], close, total], axis=2)
        completed = _rows(so_far, tf.maximum(lasts, firsts - 1))
        usable = (advance >= MIN_SPACING * self._bar_seconds) | tf.equal(advance, 0)
        return tf.split(tf.where(usable, completed, constant(math.nan, x)), 5, axis=2)


@functools.cache
def _clock_of(zone: str | None) -> Clock:
    """Build a zone's table: find the days on which its offset changes, and then the second within each."""
    if zone is None:
        return Clock(np.array([-np.inf]), np.zeros(1))
    rules = ZoneInfo(zone)

    def offset(time: int) -> float:
        change = (EPOCH + timedelta(seconds=time)).astimezone(rules).utcoffset()
        return change.total_seconds() if change else 0.0

    starts, offsets = [-np.inf], [offset(FIRST_DAY * DAY)]
    for end in range(FIRST_DAY * DAY, LAST_DAY * DAY, DAY):
        if (new := offset(end)) != offsets[-1]:
            day = range(end - DAY, end + 1)
            starts.append(day[bisect.bisect_left(day, True, key=lambda time: offset(time) != offsets[-1])])
            offsets.append(new)
    return Clock(np.array(starts), np.array(offsets))


def _whole_spans(time: tf.Tensor, seconds: int) -> tf.Tensor:
    """Count the whole spans of `seconds` since the Monday before the epoch."""
    # In integers, since XLA multiplies by a reciprocal, which can put a bar on the wrong side of a boundary.
    return tf.cast((tf.cast(tf.floor(time), tf.int64) - MONDAY) // seconds, time.dtype)


def _rows(x: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, numbers[..., 0], batch_dims=1)


def _seconds(owner: object, name: str, duration: Any, signed: bool = False) -> int:
    """Parse a duration such as "5min" or "9h30min" into seconds. Only a `signed` one may be 0 or less."""
    part, text = rf"(\d{{1,6}}) ?({'|'.join(UNITS)}) ?", duration.lower() if isinstance(duration, str) else ""
    seconds = sum(int(count) * UNITS[unit] for count, unit in re.findall(part, text)) * (-1 if "-" in text else 1)
    if not re.fullmatch(f"-?({part})+", text) or not (signed or seconds > 0):
        rule = 'a length of time such as "30s", "5min", "9h30min", "1d" or "1w"'
        raise arguments.refusal(owner, name, duration, rule)
    return seconds
