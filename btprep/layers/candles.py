"""What a bar's open, high, low and close say together."""

import math

import tensorflow as tf

from btprep.layers.banks import Result, Rolling
from btprep.layers.base import CausalLayer, State, Step
from btprep.layers.maths import windows
from btprep.layers.maths.guards import divide, log, root
from btprep.layers.registry import register


@register("candle")
class CandleShape(CausalLayer):
    """The signed body and the two wicks, as shares of the bar's range. All are 0 on a flat bar."""

    columns = ("open", "high", "low", "close")
    parts = ("body", "upper", "lower")

    def step(self, x: tf.Tensor, state: State) -> Step:
        open_, high, low, close = tf.split(x, 4, axis=2)
        lengths = [close - open_, high - tf.maximum(open_, close), tf.minimum(open_, close) - low]
        return divide(tf.concat(lengths, axis=2), high - low), state


@register("parkinson")
class Parkinson(Rolling):
    """Volatility per bar from `period` ranges: sqrt(mean(log(high / low) ** 2) / (4 log 2))."""

    columns = ("high", "low")
    _needs = "positive prices"

    def compute(self, x: tf.Tensor, period: int) -> Result:
        high, low = tf.split(log(x), 2, axis=2)
        return root(windows.mean(tf.square(high - low), period) / (4 * math.log(2)))


@register("garman_klass")
class GarmanKlass(Rolling):
    """Volatility per bar: sqrt(mean(log(high / low) ** 2 / 2 - (2 log 2 - 1) * log(close / open) ** 2))."""

    columns = ("open", "high", "low", "close")
    _needs = "positive prices"

    def compute(self, x: tf.Tensor, period: int) -> Result:
        open_, high, low, close = tf.split(log(x), 4, axis=2)
        variance = tf.square(high - low) / 2 - (2 * math.log(2) - 1) * tf.square(close - open_)
        return root(windows.mean(variance, period))
