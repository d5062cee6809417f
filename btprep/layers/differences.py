"""Layers that compare a bar with earlier ones, or fill it from them."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.banks import Maskable, Result, Rolling
from btprep.layers.base import POSITIVE, CausalLayer, Channel, State, Step, register, stateful
from btprep.layers.maths import guards, smoothing, windows
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, row_numbers, take


class Lagged(Maskable):
    """A function of x[n - lag] and x[n]. The first `lag` rows compare with x[0]."""

    _period_name = "lag"

    def __init__(self, lag: Periods = 1, **kwargs: Any) -> None:
        """Set the lag.

        Args:
            lag: how many bars back, or a list of lags for a channel of each.
        """
        super().__init__(lag, **kwargs)
        self.lag = self.period

    def reach(self, period: int) -> int:
        return period


@register("diff")
class Difference(Lagged):
    """The change over `lag` bars: x[n] - x[n - lag].

    In an expression it is `diff(x, lag=1)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(x, period)
        return now - then


@register("lag")
class Lag(Lagged):
    """The value `lag` bars earlier: x[n - lag].

    In an expression it is `lag(x, lag=1)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.ends(x, period)[0]


@register("returns")
class Return(Lagged):
    """The simple return over `lag` bars: (x[n] - x[n - lag]) / |x[n - lag]|, or 0 after a price of 0.

    In an expression it is `returns(x, lag=1)`.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        return windows.returns(x, period)


@register("log_returns")
class LogReturn(Lagged):
    """The logarithmic return over `lag` bars: log(x[n] / x[n - lag]).

    In an expression it is `log_returns(x, lag=1)`.
    """

    _needs = POSITIVE

    def compute(self, x: tf.Tensor, period: int) -> Result:
        then, now = windows.ends(guards.log(x), period)
        return now - then


@register("fracdiff")
class FractionalDifference(Rolling):
    """The fractional difference (1 - lag) ** order. An order between 0 and 1 keeps some memory of the level.

    In an expression it is `fracdiff(x, order, period=100)`.

    Args:
        order: above 0 and at most 2. With 1 it is the plain difference.
        period: the terms kept, which is the bars that it reads, or a list of those.
    """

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

    In an expression it is `wavelet(x, period)`.

    Args:
        period: an even number of bars, or a list of those for a channel of each.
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
    """Each channel less the next one, `[B, N, C] -> [B, N, C - 1]`: fast less slow, on a bank of averages.

    In an expression it is `bank_diff(x)`.
    """

    def step(self, x: tf.Tensor, state: State) -> Step:
        return x[..., :-1] - x[..., 1:], state

    def _channels(self, width: int) -> list[Channel]:
        return [Channel((first, first + 1), warmup=0) for first in range(width - 1)]

    def _check_width(self, width: int) -> None:
        if width < 2:
            raise ConfigError("BankDifference needs two channels or more, as in bank_diff(ema(close, [8, 32])).")


@register("ffill")
class ForwardFill(CausalLayer):
    """The latest value that is not blank. Before the first, or once it is over `limit` bars old, `default`.

    In an expression it is `ffill(x, limit=None, default=0)`.

    Args:
        limit: the most bars for which a value is carried. With None it is carried for good.
        default: what stands where there is no value to carry.
    """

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
