"""A layer that measures the bars' own calendar."""

import math

import tensorflow as tf

from btprep.layers.base import CausalLayer, State, Step, register, stateful
from btprep.layers.maths.guards import divide
from btprep.layers.maths.shapes import Size

YEAR = 365.25 * 86_400


@register("bars_per_year")
class BarsPerYear(CausalLayer):
    """How many bars a year has, going by all the bars so far. Nights, weekends and holidays count once seen."""

    columns = ("time",)

    @property
    def warmup(self) -> int:
        return 1

    @property
    def lookback(self) -> float:
        return math.inf

    def initial_state(self, batch_size: Size) -> State:
        zeros = self._zeros(batch_size, width=1)
        return zeros, zeros

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        seen, first = state
        first, counts = tf.where(seen > 0, first, x[:, :1]), seen + tf.cumsum(tf.ones_like(x), axis=1)
        return divide(YEAR * (counts - 1), x - first), (counts[:, -1:], first)
