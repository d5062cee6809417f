"""Moving averages and other statistics of recent bars. Variances divide by the period, as TA-Lib's do."""

import math

import tensorflow as tf

from btprep.layers.banks import Exponential, Maskable, Result, Rolling, Smoother, Wilders
from btprep.layers.base import Step, register
from btprep.layers.maths import logic, windows
from btprep.layers.maths.guards import constant, divide, root
from btprep.layers.signals import Latch


@register("sma")
class SMA(Maskable):
    """The mean of the last `period` bars.

    In an expression it is `sma(x, period)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.mean(x, period)


@register("ema")
class EMA(Exponential):
    """The exponential average with weight 2 / (period + 1), seeded with the mean of the first `period` bars.

    In an expression it is `ema(x, period)`.
    """

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return smooth.mean(x)


@register("cummean")
class CumulativeMean(Latch):
    """The mean of all the values since the input warmed up. A blank is left out, and its own result is blank.

    In an expression it is `cummean(x)`.
    """

    _remembered = 2

    def _advance(self, x: tf.Tensor, ready: tf.Tensor, *last: tf.Tensor) -> Step:
        counted = ready & tf.math.is_finite(x)
        terms = tf.where(counted, x, constant(0, x)), tf.cast(counted, x.dtype)
        sums, counts = (before + tf.cumsum(each, axis=1) for before, each in zip(last, terms, strict=True))
        return logic.keep_blanks(divide(sums, counts), x), (sums[:, -1:], counts[:, -1:])


@register("wma")
class WMA(Maskable):
    """The mean of the last `period` bars, with weights that rise from 1 to `period`.

    In an expression it is `wma(x, period)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.mean(x, period) + windows.trend(x, period) * (2 / (period + 1))


@register("wilder")
class WilderAverage(Wilders):
    """The exponential average with weight 1 / period, seeded with the mean of the first `period` bars.

    In an expression it is `wilder(x, period=14)`.
    """

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return smooth.mean(x)


@register("vwap")
class VWAP(Rolling):
    """The mean of (high + low + close) / 3 over `period` bars, weighted by volume if there was any.

    In an expression it is `vwap(period)`. It reads high, low, close and volume.
    """

    columns = ("high", "low", "close", "volume")

    def compute(self, x: tf.Tensor, period: int) -> Result:
        high, low, close, volume = tf.split(x, 4, axis=2)
        typical = close + ((high - close) + (low - close)) / 3  # exactly the close on a flat bar
        return windows.weighted_mean(typical, volume, period)


@register("sum")
class RollingSum(Maskable):
    """The sum of the last `period` bars.

    In an expression it is `sum(x, period)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.total(x, period)


@register("var")
class RollingVariance(Maskable):
    """The variance of the last `period` bars.

    In an expression it is `var(x, period)`.
    """

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.variance(x, period)


@register("std")
class RollingStd(Maskable):
    """The standard deviation of the last `period` bars.

    In an expression it is `std(x, period)`.
    """

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return root(windows.variance(x, period))


@register("ewvar")
class EWVariance(Exponential):
    """The variance about the EMA, with the same weights, seeded with that of the first `period` bars.

    In an expression it is `ewvar(x, period)`.
    """

    _least_period, _averages, _margin = 2, 2, 100

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return smooth.spread(x)[1]


@register("min")
class RollingMin(Maskable):
    """The least of the last `period` bars.

    In an expression it is `min(x, period)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.minimum(x, period)


@register("max")
class RollingMax(Maskable):
    """The greatest of the last `period` bars.

    In an expression it is `max(x, period)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.maximum(x, period)


@register("slope")
class Slope(Maskable):
    """The rise per bar of the least-squares line through the last `period` bars.

    In an expression it is `slope(x, period)`.
    """

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.trend(x, period) * (12 / (period**2 - 1))


@register("corr")
class Correlation(Rolling):
    """Pearson's correlation of two series over `period` bars, or 0 where either is flat.

    In an expression it is `corr(x, y, period)`.
    """

    arity, _least_period = 2, 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        spread_a, spread_b = tf.split(root(windows.variance(x, period)), 2, axis=2)
        a, b = tf.split(x, 2, axis=2)
        return divide(windows.covariance(a, b, period), spread_a * spread_b)


@register("beta")
class Beta(Rolling):
    """The slope of the second price's last `period` returns on the first's. As in TA-Lib, the market comes first.

    In an expression it is `beta(x, y, period)`.
    """

    arity, _least_period = 2, 2

    def reach(self, period: int) -> int:
        return period

    def compute(self, x: tf.Tensor, period: int) -> Result:
        market, asset = tf.split(windows.returns(x, 1), 2, axis=2)
        return divide(windows.covariance(market, asset, period), windows.variance(market, period))


@register("ornstein_uhlenbeck")
class OrnsteinUhlenbeck(Rolling):
    """A mean-reverting process fitted to the last `period` steps of x, by least squares of x on its previous value.

    With a slope of b, x is drawn back to `level`, half way in `half_life` = -ln 2 / ln b bars, and strays from it by a
    standard `deviation`. b is kept between 0 and the slope whose half-life is `period`, so a series that does not
    revert within the window has that half-life. A flat window has a half-life of 0.

    In an expression it is `ornstein_uhlenbeck(x, period)`, with the parts `.half_life`, `.level` and `.deviation`.
    """

    parts, _least_period = ("half_life", "level", "deviation"), 3

    def reach(self, period: int) -> int:
        return period

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(x, 1)
        variance, covariance = windows.variance(then, period), windows.covariance(then, now, period)
        slope = tf.minimum(tf.nn.relu(divide(covariance, variance)), constant(0.5 ** (1 / period), x))
        half_life = divide(constant(-math.log(2), x), tf.math.log(tf.where(slope > 0, slope, constant(1, x))))
        first, last = windows.ends(x, period)
        level = windows.mean(then, period) + (last - first) / (period * (1 - slope))
        residual = windows.variance(now, period) - slope * (2 * covariance - slope * variance)
        return half_life, level, root(residual / (1 - tf.square(slope)))
