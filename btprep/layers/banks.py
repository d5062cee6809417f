"""Layers that take a period or a list of them, and the kind among them that reads a window."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.base import CausalLayer, Channel, State, Step, stateful
from btprep.layers.maths.shapes import Size, interleave, newest, size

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
        parts = tf.nest.flatten(results)
        for part in parts:
            if len(part.shape) != 3 or (part.shape[1] is not None and part.shape[1] < (x.shape[1] or 0)):
                raise ConfigError(
                    f"{type(self).__name__} gave shape {tuple(part.shape)} for {x.shape[1]} bars. It must give "
                    "[batch, bars, channels], with a row for each. To be handed more earlier bars, override `reach`."
                )
        return interleave([newest(part, size(x, 1)) for part in parts], len(self._groups(x.shape[2])))


class Rolling(Bank):
    """A layer that reads a fixed number of earlier bars. A subclass writes `compute`, and gets the rest for free.

    Before the first bar, the window is filled with copies of that bar.
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        """`[B, reach + N, C] -> [B, N, C]`. A longer result is cut to its last N rows."""
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, period).")

    def initial_state(self, batch_size: Size) -> State:
        return self._zeros(batch_size, width=1), self._zeros(batch_size, rows=self.warmup)

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        begun, history = state
        series = tf.concat([tf.where(begun > 0, history, x[:, :1]), x], axis=1)
        results = [self.compute(series[:, self.warmup - self.reach(period) :], period) for period in self._periods]
        return self._join(results, x), (tf.ones_like(begun), newest(series, self.warmup))
