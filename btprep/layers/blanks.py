"""Columns that have a value on some bars only."""

import math
from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import CausalLayer, State, Step, stateful
from btprep.layers.maths import scans
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, row_numbers, take
from btprep.layers.registry import register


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
        sources = scans.latest(~tf.math.is_nan(series))[:, 1:]
        ages = row_numbers(x) + 1 - tf.where(sources > 0, tf.cast(sources, x.dtype), -age)
        y = tf.where(ages <= self.lookback, take(series, sources), constant(self.default, x))
        return y, (y[:, -1:], ages[:, -1:])
