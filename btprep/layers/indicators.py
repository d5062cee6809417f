"""Technical indicators: the classic ones, scaled and seeded as in TA-Lib, and then measures of a bar's range."""

import math
from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.banks import Maskable, Recursive, Result, Rolling, Smoother, Wilders
from btprep.layers.base import CausalLayer, State, Step, register, stateful
from btprep.layers.maths import windows
from btprep.layers.maths.guards import constant, divide, log, root
from btprep.layers.maths.shapes import Size, previous
from btprep.layers.maths.smoothing import ema_decay


@register("rsi")
class RSI(Wilders):
    """The relative strength index: 100 * gains / (gains + losses), over Wilder's averages. It is 50 if flat.

    In an expression it is `rsi(x, period=14)`.
    """

    _least_period, _averages, _margin = 2, 2, 100

    def reach(self, period: int) -> int:
        return period

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        change = x - smooth.previous(x)
        return 50 + 50 * divide(smooth.mean(change, after=1), smooth.mean(tf.abs(change), after=1))


@register("atr")
class ATR(Wilders):
    """Wilder's average of the true range, which spans a bar and the close before it.

    In an expression it is `atr(period=14)`. It reads high, low and close.
    """

    columns = ("high", "low", "close")

    def reach(self, period: int) -> int:
        return period

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        (high, low, _), last_close = tf.split(x, 3, axis=2), tf.split(smooth.previous(x), 3, axis=2)[2]
        return smooth.mean(tf.maximum(high, last_close) - tf.minimum(low, last_close), after=1)


@register("adx")
class ADX(Wilders):
    """The strength of the trend, from 0 to 100: Wilder's average of |+DI - -DI| / (+DI + -DI).

    In an expression it is `adx(period=14)`. It reads high, low and close.
    """

    columns = ("high", "low", "close")
    _least_period, _averages, _margin = 2, 3, 1000

    def reach(self, period: int) -> int:
        return 2 * period - 1

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        up, low_change, _ = tf.split(x - smooth.previous(x), 3, axis=2)
        down = -low_change
        # The true range divides both indices, and so cancels.
        plus, minus = (smooth.mean(a * tf.cast((a > b) & (a > 0), x.dtype)) for a, b in ((up, down), (down, up)))
        return smooth.mean(100 * divide(tf.abs(plus - minus), plus + minus), after=smooth.period)


@register("macd")
class MACD(Recursive):
    """The line EMA(fast) - EMA(slow), its EMA(signal), and the gap between those two.

    In an expression it is `macd(x, fast=12, slow=26, signal=9)`, with the parts `.line`, `.signal` and `.histogram`.

    Args:
        fast: the faster average's period, in bars.
        slow: the slower one's, or a list of periods for a set of channels for each.
        signal: the period of the line's own average.
    """

    parts = ("line", "signal", "histogram")
    _period_name, _least_period, _averages, _margin = "slow", 2, 3, 100

    def __init__(self, fast: int = 12, slow: Periods = 26, signal: int = 9, **kwargs: Any) -> None:
        super().__init__(slow, **kwargs)
        self.fast, self.slow = arguments.whole(self, "fast", fast, most=min(self._periods) - 1), self.period
        self.signal = arguments.whole(self, "signal", signal)

    def reach(self, period: int) -> int:
        return period + self.signal - 2

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        slow = smooth.period
        line = smooth.ema(x, self.fast, after=slow - self.fast) - smooth.mean(x)  # both seeds end on the same bar
        signal = smooth.ema(line, self.signal, after=slow - 1)
        return line, signal, line - signal

    def _slowest_decays(self) -> list[float]:
        return [max(decay, ema_decay(self.signal)) for decay in self._decays()]


@register("bollinger")
class BollingerBands(Maskable):
    """The SMA, with a band `width` standard deviations to either side.

    In an expression it is `bollinger(x, period=20, width=2)`, with the parts `.upper`, `.middle` and `.lower`.

    Args:
        period: in bars, or a list of periods for a channel of each.
        width: the distance of each band from the middle, in standard deviations.
    """

    parts = ("upper", "middle", "lower")
    _least_period = 2

    def __init__(self, period: Periods = 20, width: float = 2.0, **kwargs: Any) -> None:
        super().__init__(period, **kwargs)
        self.width = arguments.number(self, "width", width, above=0)

    def compute(self, x: tf.Tensor, period: int) -> Result:
        middle, margin = windows.mean(x, period), self.width * root(windows.variance(x, period))
        return middle + margin, middle, middle - margin


@register("stochastic")
class Stochastic(Rolling):
    """Where the close lies in the range of `period` bars, from 0 to 100. Its SMA is k, and the SMA of that is d.

    In an expression it is `stochastic(period=14, k_period=3, d_period=3)`, with the parts `.k` and `.d`. It reads high,
    low and close.

    Args:
        period: in bars, or a list of periods for a channel of each.
        k_period: the bars averaged for k.
        d_period: the values of k averaged for d.
    """

    columns = ("high", "low", "close")
    parts = ("k", "d")

    def __init__(self, period: Periods = 14, k_period: int = 3, d_period: int = 3, **kwargs: Any) -> None:
        super().__init__(period, **kwargs)
        self.k_period = arguments.whole(self, "k_period", k_period)
        self.d_period = arguments.whole(self, "d_period", d_period)

    def reach(self, period: int) -> int:
        return period + self.k_period + self.d_period - 3

    def compute(self, x: tf.Tensor, period: int) -> Result:
        high, low, close = tf.split(x, 3, axis=2)
        highest, lowest = windows.maximum(high, period), windows.minimum(low, period)
        k = windows.mean(100 * divide(close[:, period - 1 :] - lowest, highest - lowest), self.k_period)
        return k, windows.mean(k, self.d_period)


@register("obv")
class OBV(CausalLayer):
    """On-balance volume: the first bar's volume, plus that of every rise and less that of every fall since.

    In an expression it is `obv()`. It reads close and volume.
    """

    columns = ("close", "volume")

    @property
    def lookback(self) -> float:
        return math.inf

    def initial_state(self, batch_size: Size) -> State:
        zeros = self._zeros(batch_size, width=1)
        return zeros, zeros, zeros

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        begun, last_close, total = state
        close, volume = tf.split(x, 2, axis=2)
        last_close = tf.where(begun > 0, last_close, constant(-math.inf, x))  # the first bar counts as a rise
        totals = total + tf.cumsum(tf.sign(close - previous(close, last_close)) * volume, axis=1)
        return totals, (tf.ones_like(begun), close[:, -1:], totals[:, -1:])


@register("candle")
class CandleShape(CausalLayer):
    """The signed body and the two wicks, as fractions of the bar's range. All are 0 on a flat bar.

    In an expression it is `candle()`, with the parts `.body`, `.upper` and `.lower`. It reads open, high, low and
    close.
    """

    columns = ("open", "high", "low", "close")
    parts = ("body", "upper", "lower")

    def step(self, x: tf.Tensor, state: State) -> Step:
        open_, high, low, close = tf.split(x, 4, axis=2)
        lengths = [close - open_, high - tf.maximum(open_, close), tf.minimum(open_, close) - low]
        return divide(tf.concat(lengths, axis=2), high - low), state


@register("parkinson")
class Parkinson(Maskable):
    """Volatility per bar from `period` ranges: sqrt(mean(log(high / low) ** 2) / (4 log 2)).

    In an expression it is `parkinson(period)`. It reads high and low.
    """

    columns = ("high", "low")
    _needs = "positive prices"

    def compute(self, x: tf.Tensor, period: int) -> Result:
        high, low = tf.split(log(x), 2, axis=2)
        return root(windows.mean(tf.square(high - low), period) / (4 * math.log(2)))


@register("garman_klass")
class GarmanKlass(Maskable):
    """Volatility per bar: sqrt(mean(log(high / low) ** 2 / 2 - (2 log 2 - 1) * log(close / open) ** 2)).

    In an expression it is `garman_klass(period)`. It reads open, high, low and close.
    """

    columns = ("open", "high", "low", "close")
    _needs = "positive prices"

    def compute(self, x: tf.Tensor, period: int) -> Result:
        open_, high, low, close = tf.split(log(x), 4, axis=2)
        variance = tf.square(high - low) / 2 - (2 * math.log(2) - 1) * tf.square(close - open_)
        return root(windows.mean(variance, period))
