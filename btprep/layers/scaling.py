"""Measures of spread, and layers that bring a series to a common scale."""

import tensorflow as tf

from btprep.layers.banks import Result, Rolling
from btprep.layers.maths import windows
from btprep.layers.maths.guards import root
from btprep.layers.registry import register


@register("std")
class RollingStd(Rolling):
    """The standard deviation of the last `period` bars, with `period` as the divisor."""

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return root(windows.variance(x, period))


@register("zscore")
class ZScore(Rolling):
    """(x - mean) / std over the last `period` bars, or 0 where they are all equal."""

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.zscore(x, period)
