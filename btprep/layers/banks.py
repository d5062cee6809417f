"""The two kinds of layer that take a period: those that read a window, and those that carry a running state."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.base import CausalLayer, Channel, State
from btprep.layers.maths import smoothing
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, interleave, newest, previous, size
from btprep.layers.maths.smoothing import Age, Average

Result: TypeAlias = tf.Tensor | Sequence[tf.Tensor]  # one tensor for each of a layer's `parts`


class Bank(CausalLayer):
    """A list of periods gives a bank of channels, ordered by input channel, then by period, then by part."""

    _period_name = "period"
    _least_period = 1
    _greatest_period = arguments.MAX_PERIOD

    def __init__(self, period: Periods, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.period = arguments.bank(self, self._period_name, period, self._least_period, self._greatest_period)

    def reach(self, period: int) -> int:
        """How many earlier bars the first proper output needs."""
        return period - 1

    @property
    def warmup(self) -> int:
        return max(self.reach(period) for period in self._periods)

    @property
    def _periods(self) -> list[int]:
        return [self.period] if isinstance(self.period, int) else list(self.period)

    def _channels(self, width: int) -> list[Channel]:
        return [
            Channel(sources, self.reach(period), period, part)
            for sources in self._groups(width)
            for period in self._periods
            for part in self._parts
        ]

    def _join(self, results: list[Result], x: tf.Tensor) -> tf.Tensor:
        parts = [newest(part, size(x, 1)) for part in tf.nest.flatten(results)]
        return interleave(parts, len(self._groups(x.shape[2])))


class Rolling(Bank):
    """A layer that reads a fixed number of earlier bars. A subclass writes `compute`, and gets the rest for free.

    Before the first bar, the window is filled with copies of that bar.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        """`[B, reach + N, C] -> [B, N, C]`. A longer result is cut to its last N rows."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, period).")

    def initial_state(self, batch_size: Size) -> State:
        return self._zeros(batch_size, width=1), self._zeros(batch_size, rows=self.warmup)

    def step(self, x: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        begun, history = state
        series = tf.concat([tf.where(begun > 0, history, x[:, :1]), x], axis=1)
        results = [self.compute(series[:, self.warmup - self.reach(period) :], period) for period in self._periods]
        return self._join(results, x), (tf.ones_like(begun), newest(series, self.warmup))


class Smoother:
    """The running averages of one period of a layer, over one chunk. Each call advances the next of them."""

    def __init__(self, states: Sequence[Average], age: Age, last: tf.Tensor) -> None:
        self._states, self._age, self._last = iter(states), age, last
        self.new_states: list[Average] = []

    def previous(self, x: tf.Tensor) -> tf.Tensor:
        """The layer's input, one bar earlier."""
        return previous(x, self._last)

    def gap(self, x: tf.Tensor, period: int, decay: float | tf.Tensor, after: int = 0) -> tf.Tensor:
        """x less its average, which is seeded on the `period` rows that follow the first `after`."""
        gaps, state = smoothing.gap(x, next(self._states), self._age.after(after), period, decay)
        self.new_states.append(state)
        return gaps

    def ema(self, x: tf.Tensor, period: int, after: int = 0) -> tf.Tensor:
        return x - self.gap(x, period, smoothing.ema_decay(period), after)

    def wilder(self, x: tf.Tensor, period: int, after: int = 0) -> tf.Tensor:
        return x - self.gap(x, period, smoothing.wilder_decay(period), after)


class Recursive(Bank):
    """A layer made of exponential averages. They are seeded only once the input's own warm-up is over."""

    _averages = 1

    def _advance(self, x: tf.Tensor, period: int, smooth: Smoother) -> Result:
        raise NotImplementedError

    def _memory(self, period: int) -> int:
        """The rows that it takes to forget the seed."""
        raise NotImplementedError

    @property
    def lookback(self) -> float:
        return max(self.reach(period) + self._memory(period) for period in self._periods)

    def initial_state(self, batch_size: Size) -> State:
        seen, last = self._zeros(batch_size, width=1), self._zeros(batch_size)
        zeros = self._zeros(batch_size, width=len(self._groups(self._width)))
        return seen, last, (((zeros, zeros),) * self._averages,) * len(self._periods)

    def step(self, x: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        seen, last, bank = state
        waits = np.array(self._input_warmups[: len(self._groups(x.shape[2]))], float)
        age = Age(seen - constant(waits, x), -int(waits.max()))
        last = tf.where(seen > 0, last, x[:, :1])
        smoothers = [Smoother(states, age, last) for states in bank]
        results = [self._advance(x, period, smooth) for period, smooth in zip(self._periods, smoothers, strict=True)]
        bank = tuple(tuple(smooth.new_states) for smooth in smoothers)
        return self._join(results, x), (seen + tf.cast(size(x, 1), seen.dtype), x[:, -1:], bank)
