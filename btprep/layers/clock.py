"""Layers that read the time, in epoch seconds. Days begin at midnight on the bars' own clock, and weeks on Monday."""

import math
import re
from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.banks import Result, Rolling
from btprep.layers.base import CausalLayer, State, Step, register
from btprep.layers.maths import smoothing
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import previous

DAY = 86_400
MONDAY = -3 * DAY  # the epoch was a Thursday
CLOSEST = 0.9  # of a bar: daily ones are 23 hours apart when the clocks change


@register("time_of_day")
class TimeOfDay(CausalLayer):
    """The time as a point on a circle that turns once a day."""

    columns = ("time",)
    parts = ("sin", "cos")

    def step(self, x: tf.Tensor, state: State) -> Step:
        return _on_circle(x, DAY), state


@register("time_of_week")
class TimeOfWeek(CausalLayer):
    """The time as a point on a circle that turns once a week."""

    columns = ("time",)
    parts = ("sin", "cos")

    def step(self, x: tf.Tensor, state: State) -> Step:
        return _on_circle(x, 7 * DAY), state


@register("timeframe")
class HigherTimeframe(Rolling):
    """The latest completed bar of length `span`, such as "1h", made from bars of length `bar`, such as "5min".

    It is complete at the close of its last bar or, if that bar is missing, when a later one comes.
    """

    columns = ("open", "high", "low", "close", "volume", "time")
    parts = ("open", "high", "low", "close", "volume")

    def __init__(self, span: str, bar: str, **kwargs: Any) -> None:
        long, short = _seconds(self, "span", span), _seconds(self, "bar", bar)
        if long % short or not 2 <= long // short <= arguments.MAX_PERIOD:
            raise arguments.refusal(self, "span", span, f"from 2 to {arguments.MAX_PERIOD:,} whole bars of {bar}")
        super().__init__(long // short, **kwargs)
        self.span, self.bar, self._bar_seconds = span, bar, short
        self._needs = f"times that are at least one bar of {bar} apart"

    def reach(self, period: int) -> int:
        return 2 * period - 2  # the span in progress, and the whole one before it

    def compute(self, x: tf.Tensor, period: int) -> Result:
        open_, high, low, close, volume, time = tf.split(x, 6, axis=2)
        advance = time - previous(time, time[:, :1])
        spans = _whole_spans(time, period * self._bar_seconds)
        # The copies that fill the first window share one time, and must not add to the first span's volume.
        begins = tf.not_equal(spans, previous(spans, spans[:, :1])) | tf.equal(advance, 0)
        ends = _whole_spans(time + self._bar_seconds, period * self._bar_seconds) > spans

        firsts, lasts = smoothing.latest(begins), smoothing.latest(ends)
        extremes = smoothing.within_runs(tf.maximum, tf.concat([high, -low], axis=2), firsts, period)
        total = smoothing.within_runs(tf.add, volume, firsts, period)
        so_far = tf.concat([_rows(open_, firsts), extremes[..., :1], -extremes[..., 1:], close, total], axis=2)
        completed = _rows(so_far, tf.maximum(lasts, firsts - 1))
        usable = (advance >= CLOSEST * self._bar_seconds) | tf.equal(advance, 0)
        return tf.split(tf.where(usable, completed, constant(math.nan, x)), 5, axis=2)


def _on_circle(time: tf.Tensor, turn: int) -> tf.Tensor:
    """The sine and cosine of the time, for a circle that takes `turn` seconds."""
    angle = (time - MONDAY - turn * _whole_spans(time, turn)) * (2 * math.pi / turn)
    return tf.concat([tf.sin(angle), tf.cos(angle)], axis=2)


def _whole_spans(time: tf.Tensor, seconds: int) -> tf.Tensor:
    """Counts the whole spans of `seconds` since the Monday before the epoch."""
    # In integers, since XLA multiplies by a reciprocal, which can put a bar on the wrong side of a boundary.
    return tf.cast((tf.cast(tf.floor(time), tf.int64) - MONDAY) // seconds, time.dtype)


def _rows(x: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    return tf.gather(x, numbers[..., 0], batch_dims=1)


def _seconds(owner: object, name: str, duration: Any) -> int:
    """A duration such as "5min", in seconds."""
    units = {"s": 1, "min": 60, "h": 3_600, "d": DAY, "w": 7 * DAY}
    found = re.fullmatch(r"([1-9]\d{0,5}) ?(s|min|h|d|w)", duration.lower()) if isinstance(duration, str) else None
    if not found:
        raise arguments.refusal(owner, name, duration, 'a length of time such as "30s", "5min", "4h", "1d" or "1w"')
    return int(found[1]) * units[found[2]]
