"""Moving averages."""

import tensorflow as tf

from btprep.layers.banks import Result, Rolling
from btprep.layers.maths import windows
from btprep.layers.recursive import Exponential, Smoother, Wilders
from btprep.layers.registry import register


@register("sma")
class SMA(Rolling):
    """The mean of the last `period` bars."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.mean(x, period)


@register("ema")
class EMA(Exponential):
    """The exponential average with weight 2 / (period + 1), seeded with the mean of the first `period` bars.

    With `learn=True` the period is trained, up to `max_period`.
    """

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return smooth.mean(x)


@register("wma")
class WMA(Rolling):
    """The mean of the last `period` bars, with weights that rise from 1 to `period`."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.mean(x, period) + windows.trend(x, period) * (2 / (period + 1))


@register("wilder")
class WilderAverage(Wilders):
    """The exponential average with weight 1 / period, seeded with the mean of the first `period` bars."""

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return smooth.mean(x)


@register("vwap")
class VWAP(Rolling):
    """The mean of (high + low + close) / 3 over `period` bars, weighted by volume if there was any."""

    columns = ("high", "low", "close", "volume")

    def compute(self, x: tf.Tensor, period: int) -> Result:
        high, low, close, volume = tf.split(x, 4, axis=2)
        typical = close + ((high - close) + (low - close)) / 3  # exactly the close on a flat bar
        return windows.weighted_mean(typical, volume, period)
