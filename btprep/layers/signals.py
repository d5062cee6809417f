"""Layers that turn conditions into signals, and remember them from bar to bar. A condition is true where it is not 0.

A blank is never taken for false: the output is blank for as long as it depends on one.
"""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import CausalLayer, State, Step, register, stateful
from btprep.layers.maths import logic
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, previous, row_numbers, size
from btprep.layers.maths.smoothing import carry_forward


class Latch(CausalLayer):
    """A layer that remembers something of its input indefinitely. Rows are ignored until every input has warmed up."""

    _remembered = 1  # values for each output channel, which start at 0
    _is_channelwise = True

    def _advance(self, x: tf.Tensor, ready: tf.Tensor, *last: tf.Tensor) -> Step:
        """Return the output and the values to remember. `ready` is false on the rows that must be ignored."""
        raise NotImplementedError

    @property
    def lookback(self) -> float:
        return math.inf

    def initial_state(self, batch_size: Size) -> State:
        seen = self._zeros(batch_size, width=1)
        return seen, (self._zeros(batch_size, width=self._width // self.arity),) * self._remembered

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        seen, last = state
        waits = np.broadcast_to(self._input_warmups, x.shape[2]).reshape(self.arity, -1).max(axis=0)
        y, last = self._advance(x, seen + row_numbers(x) >= constant(waits.astype(float), x), *last)
        return y, (seen + tf.cast(size(x, 1), seen.dtype), last)


@register("cross")
class Cross(Latch):
    """1 on the bar where a crosses above b, -1 where it crosses below, and otherwise 0, as backtrader's CrossOver.

    If the two touch, it is a crossing only when they part the other way round, and on the bar that they do.

    In an expression it is `cross(a, b)`.
    """

    arity, _operands = 2, ("a", "b")

    @property
    def warmup(self) -> int:
        return 1

    def _advance(self, x: tf.Tensor, ready: tf.Tensor, *last: tf.Tensor) -> Step:
        side = tf.where(ready, logic.side(*tf.split(x, 2, axis=2)), constant(0, x))
        sides = carry_forward(side, logic.true(side), last[0])
        before = previous(sides, last[0])
        y = tf.where(side * before < 0, side, constant(0, x))
        return logic.keep_blanks(y, side, before), (sides[:, -1:],)


@register("hold")
class Hold(Latch):
    """1 from a bar where `enter` is true until one where `exit` is, and otherwise 0. If both are true, `exit` wins.

    In an expression it is `hold(enter, exit)`.
    """

    arity, _operands = 2, ("enter", "exit")

    def _advance(self, x: tf.Tensor, ready: tf.Tensor, *last: tf.Tensor) -> Step:
        enter, exit_ = tf.split(x, 2, axis=2)
        events = ready & (logic.true(enter) | logic.true(exit_))
        y = carry_forward(logic.keep_blanks(logic.negate(exit_), enter), events, last[0])
        return y, (y[:, -1:],)


@register("bars_since")
class BarsSince(Latch):
    """The bars since the condition was last true, which is 0 while it is. It stops at `limit`, and starts there.

    In an expression it is `bars_since(condition, limit)`.

    Args:
        limit: the greatest count, in bars.
    """

    _operands, _remembered = ("condition",), 2

    def __init__(self, limit: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.limit = arguments.whole(self, "limit", limit)

    @property
    def lookback(self) -> float:
        return self.limit

    def _advance(self, x: tf.Tensor, ready: tf.Tensor, *last: tf.Tensor) -> Step:
        left, last_event = last  # the bars still to go to the limit, and the condition's value when the count began
        events, rows = ready & logic.true(x), row_numbers(x)
        age = rows - carry_forward(rows, events, left - self.limit - 1)
        event = carry_forward(x, events, last_event)
        y = tf.where(age < self.limit, logic.keep_blanks(age, event), constant(self.limit, x))
        return y, (tf.maximum(self.limit - age[:, -1:], 0), event[:, -1:])
