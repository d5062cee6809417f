"""Layers that bring a series to a common scale, whatever its units."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from btprep.errors import DataError
from btprep.layers.banks import Exponential, Maskable, Result, Smoother
from btprep.layers.base import CausalLayer, State, Step, register
from btprep.layers.maths import windows
from btprep.layers.maths.guards import divide, root
from btprep.layers.maths.shapes import newest, size


@register("zscore")
class ZScore(Maskable):
    """The rolling z-score: (x - mean) / std over the last `period` bars, or 0 where they are all equal.

    In an expression it is `zscore(x, period)`.
    """

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.zscore(x, period)


@register("ewzscore")
class EWZScore(Exponential):
    """The exponentially weighted z-score: (x - EMA) / sqrt(EWVariance), or 0 where x is flat.

    In an expression it is `ewzscore(x, period)`.
    """

    _least_period, _averages, _margin = 2, 2, 1000

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        gap, variance = smooth.spread(x)
        return divide(gap, root(variance))


@register("volscale")
class VolatilityScale(Exponential):
    """x / sqrt(EMA(x ** 2)), for returns and other series that centre on 0. It keeps their sign.

    In an expression it is `volscale(x, period)`.
    """

    _least_period, _margin = 2, 100

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        return divide(x, root(smooth.mean(tf.square(x))))


@register("minmax")
class MinMax(Maskable):
    """Where x lies in the range of the last `period` bars, from 0 to 1, or 0.5 where they are all equal.

    In an expression it is `minmax(x, period)`.
    """

    _least_period = 2

    def compute(self, x: tf.Tensor, period: int) -> Result:
        least = windows.minimum(x, period)
        return divide(newest(x, size(least, 1)) - least, windows.maximum(x, period) - least, otherwise=0.5)


@register("rank")
class Rank(Maskable):
    """The fraction of the `period - 1` bars before x that lie below it, from 0 to 1. A tie counts as half.

    In an expression it is `rank(x, period)`.
    """

    _least_period, _greatest_period = 2, 20_000

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.rank(x, period)


@register("standardise")
class Standardiser(CausalLayer):
    """(x - mean) / std, with both fixed by `adapt` and saved with the model. Until then it changes nothing.

    In an expression it is `standardise(x)`.
    """

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        self.mean = self.add_weight((self._width,), "zeros", trainable=False, name="mean")
        self.std = self.add_weight((self._width,), "ones", trainable=False, name="std")
        self.count = self.add_weight((), "zeros", trainable=False, name="count")

    @property
    def fitted(self) -> bool:
        return self.built and bool(self.count.numpy())

    def adapt(self, x: np.ndarray | tf.Tensor) -> None:
        """Fit each channel of the training data, `[B, N, C]`. Blanks are left out."""
        values = np.asarray(x, np.float64)
        if not self.built:
            self.build(values.shape)
        if values.shape[2:] != (self._width,):
            raise DataError(f"This Standardiser takes [batch, bars, {self._width}], not {values.shape}.")
        channels = (each[np.isfinite(each)] for each in np.moveaxis(values, 2, 0))
        counts, means, stds = np.array([_moments(each) for each in channels]).T
        self.mean.assign(means)
        self.std.assign(stds)
        self.count.assign(counts.min())

    def step(self, x: tf.Tensor, state: State) -> Step:
        return divide(x - self.mean, tf.convert_to_tensor(self.std)), state


def _moments(values: np.ndarray) -> tuple[int, float, float]:
    if len(values) < 2:
        raise DataError(f"A standardiser has {len(values)} values to fit, once warm-up is over. Supply more bars.")
    centred = values - values[0]  # so that a constant has a spread of exactly 0
    return len(values), values[0] + centred.mean(), centred.std()
