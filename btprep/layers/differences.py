"""Comparisons of a bar with earlier ones."""

from typing import Any

import tensorflow as tf

from btprep.layers.arguments import Periods
from btprep.layers.banks import Result, Rolling
from btprep.layers.maths import windows
from btprep.layers.registry import register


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
