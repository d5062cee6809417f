"""Wilder's indicators, with TA-Lib's scale and seeding."""

from typing import Any

import tensorflow as tf

from btprep.layers.arguments import Periods
from btprep.layers.banks import Recursive, Result, Smoother
from btprep.layers.maths import smoothing
from btprep.layers.registry import register


@register("atr")
class ATR(Recursive):
    """Wilder's average of the true range."""

    columns = ("high", "low", "close")

    def __init__(self, period: Periods = 14, **kwargs: Any) -> None:
        super().__init__(period, **kwargs)

    def reach(self, period: int) -> int:
        return period

    def _advance(self, x: tf.Tensor, period: int, smooth: Smoother) -> Result:
        return smooth.wilder(true_range(x, smooth.previous(x)), period, after=1)

    def _memory(self, period: int) -> int:
        return smoothing.memory(smoothing.wilder_decay(period))


def true_range(bars: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """The range of a bar and the close before it, [B, N, (high, low, close)] -> [B, N, 1]."""
    high, low, close = bars[..., :1], bars[..., 1:2], before[..., 2:]
    return tf.maximum(high, close) - tf.minimum(low, close)
