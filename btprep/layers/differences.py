"""Layers that compare a bar with earlier ones, or fill it from them."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.banks import Result, Rolling
from btprep.layers.base import POSITIVE, CausalLayer, Channel, State, Step, register, stateful
from btprep.layers.maths import guards, smoothing, windows
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, row_numbers, take


class Lagged(Rolling):
    """A function of x[n - lag] and x[n]. The first `lag` rows compare with x[0]."""

    _period_name = "lag"

    def __init__(self, lag: Periods = 1, **kwargs: Any) -> None:
        super().__init__(lag, **kwargs)
        self.lag = self.period

    def reach(self, period: int) -> int:
        return period


@register("diff")
class Difference(Lagged):
    """x[n] - x[n - lag]."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(x, period)
        return now - then


@register("lag")
class Lag(Lagged):
    """x[n - lag]."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.ends(x, period)[0]


@register("returns")
class Return(Lagged):
    """(x[n] - x[n - lag]) / |x[n - lag]|, or 0 after a price of 0."""

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.returns(x, period)


@register("log_returns")
class LogReturn(Lagged):
    """log(x[n] / x[n - lag])."""

    _needs = POSITIVE

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(guards.log(x), period)
        return now - then


@register("fracdiff")
class FractionalDifference(Rolling):
    """(1 - lag) ** order, cut to `period` terms. An order between 0 and 1 keeps some memory of the level."""

    _least_period, _greatest_period = 2, 20_000

    def __init__(self, order: float, period: Periods = 100, **kwargs: Any) -> None:
        super().__init__(period, **kwargs)
        self.order = arguments.number(self, "order", order, above=0)
        if self.order > 2:
            raise arguments.refusal(self, "order", order, "at most 2. The order comes first, and then the period")

    def compute(self, x: tf.Tensor, period: int) -> Result:
        lags = np.arange(1, period)
        return windows.convolve(x, np.cumprod([1, *((lags - 1 - self.order) / lags)]))


@register("wavelet")
class Wavelet(Rolling):
    """Haar's detail at a scale of `period` bars: half the gap between the means of the window's two halves.

    The bank [2, 4, ..., p] splits a series into bands that add up to x - SMA(p).
    """

    _least_period = 2

    def __init__(self, period: Periods, **kwargs: Any) -> None:
        super().__init__(period, **kwargs)
        if any(each % 2 for each in self._periods):
            raise arguments.refusal(self, "period", period, "even, as in [2, 4, 8, 16]")

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(x, period // 2)
        return windows.mean(now - then, period // 2) / 2


@register("bank_diff")
class BankDifference(CausalLayer):
    """Each channel less the next one, `[B, N, C] -> [B, N, C - 1]`: fast less slow, on a bank of averages."""

    def step(self, x: tf.Tensor, state: State) -> Step:
        return x[..., :-1] - x[..., 1:], state

    def _channels(self, width: int) -> list[Channel]:
        return [Channel((first, first + 1), warmup=0) for first in range(width - 1)]

    def _check_width(self, width: int) -> None:
        if width < 2:
            raise ConfigError("BankDifference needs two channels or more, as in bank_diff(ema(close, [8, 32])).")


@register("ffill")
class ForwardFill(CausalLayer):
    """The latest value that is not blank. Before the first, or once it is over `limit` bars old, `default`."""

    def __init__(self, limit: int | None = None, default: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.limit = None if limit is None else arguments.whole(self, "limit", limit, least=0)
        self.default = arguments.number(self, "default", default)

    @property
    def lookback(self) -> float:
        return math.inf if self.limit is None else self.limit

    def initial_state(self, batch_size: Size) -> State:
        return self._zeros(batch_size) + self.default, self._zeros(batch_size)

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        held, age = state
        series = tf.concat([held, x], axis=1)
        sources = smoothing.latest(~tf.math.is_nan(series))[:, 1:]
        ages = row_numbers(x) + 1 - tf.where(sources > 0, tf.cast(sources, x.dtype), -age)
        y = tf.where(ages <= self.lookback, take(series, sources), constant(self.default, x))
        return y, (y[:, -1:], ages[:, -1:])
