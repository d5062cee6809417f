"""Moving averages."""

import tensorflow as tf

from btprep.layers.banks import Recursive, Result, Rolling, Smoother
from btprep.layers.maths import smoothing, windows
from btprep.layers.registry import register


@register("sma")
class SMA(Rolling):
    """The mean of the last `period` bars."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.mean(x, period)


@register("ema")
class EMA(Recursive):
    """The exponential average with weight 2 / (period + 1), seeded with the mean of the first `period` bars."""

    def _advance(self, x: tf.Tensor, period: int, smooth: Smoother) -> Result:
        return smooth.ema(x, period)

    def _memory(self, period: int) -> int:
        return smoothing.memory(smoothing.ema_decay(period))
