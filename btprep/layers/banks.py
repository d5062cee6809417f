"""Base classes for layers that take a period, or a list of periods (a bank).

`Rolling` layers read a window of bars. `Recursive` ones keep exponential averages, weighted as in an EMA
(`Exponential`) or as Wilder did (`Wilders`).
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError
from btprep.layers import arguments
from btprep.layers.arguments import Periods
from btprep.layers.base import CausalLayer, Channel, State, Step, stateful
from btprep.layers.maths import smoothing
from btprep.layers.maths.guards import constant
from btprep.layers.maths.shapes import Size, interleave, newest, previous, size
from btprep.layers.maths.smoothing import Age, Average

Result: TypeAlias = tf.Tensor | Sequence[tf.Tensor]  # one tensor for each of a layer's `parts`

MAX_PERIOD_FACTOR = 4  # by default, a learned period may grow to this multiple of its first value


class Bank(CausalLayer):
    """A layer computed once for each of its periods. Channels go by input channel, then period, then part."""

    _period_name = "period"
    _least_period = 1
    _greatest_period = arguments.MAX_PERIOD
    _is_channelwise = True
    _period_by_channel: np.ndarray | None = None  # in a batch of layers with different periods; `period` is the longest

    def __init__(self, period: Periods, **kwargs: Any) -> None:
        """Set the period.

        Args:
            period: in bars, or a list of periods for a channel of each.
        """
        super().__init__(**kwargs)
        self.period = arguments.bank(self, self._period_name, period, self._least_period, self._greatest_period)

    def reach(self, period: int) -> int:
        """Say how far back an output looks. A subclass writes this if it is not `period - 1`.

        Args:
            period: one of the layer's periods.

        Returns:
            How many earlier bars the first proper output needs.
        """
        return period - 1

    @property
    def warmup(self) -> int:
        return int(max(np.max(self.reach(period)) for period in self._periods))

    @property
    def _periods(self) -> list[Any]:
        if self._period_by_channel is not None:
            return [self._period_by_channel]
        return [self.period] if isinstance(self.period, int) else list(self.period)

    def _mixes_periods(self, one_row: bool) -> bool:
        """Tell whether a step can take `_period_by_channel`, when it has one bar or when it has any number."""
        return True

    def _channels(self, width: int) -> list[Channel]:
        return [
            Channel(sources, self.reach(period), period, part)
            for sources in self._groups(width)
            for period in self._periods
            for part in self._parts
        ]

    def _join(self, results: list[Result], x: tf.Tensor) -> tf.Tensor:
        """Interleave the periods' results into one tensor, cut to the rows of x."""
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

    Example:
        @bp.layers.register("rose")
        class Rose(bp.layers.Rolling):
            def reach(self, period):
                return period

            def compute(self, x, period):
                return keras.ops.sign(x[:, period:] - x[:, :-period])

        print(bp.compute_features(bars, "rose(close, [1, 5])").tail())
    """

    def compute(self, x: tf.Tensor, period: int) -> Result:
        """Compute the output for one period. A subclass writes this.

        Args:
            x: `[B, reach + N, C]`, which is N new bars after the `reach(period)` before them.
            period: one of the layer's periods.

        Returns:
            `[B, N, C]`, or a tuple with one for each of `parts`. A longer result is cut to its last N rows.
        """
        raise NotImplementedError(f"{type(self).__name__} must define compute(x, period).")

    def initial_state(self, batch_size: Size) -> State:
        return self._zeros(batch_size, width=1), self._zeros(batch_size, rows=self.warmup)

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        begun, history = state
        series = tf.concat([tf.where(begun > 0, history, x[:, :1]), x], axis=1)
        results = [self.compute(self._window(series, period), period) for period in self._periods]
        return self._join(results, x), (tf.ones_like(begun), newest(series, self.warmup))

    def _mixes_periods(self, one_row: bool) -> bool:
        return False

    def _window(self, series: tf.Tensor, period: Any) -> tf.Tensor:
        """Cut the series to the rows that this period reads."""
        return series[:, self.warmup - self.reach(period) :]


class Maskable(Rolling):
    """A rolling layer whose `compute` also takes a period for each channel, with one window as long as the longest.

    The rows that are too old for a channel are replaced by its newest. Such rows change no extreme or rank, and add
    nothing to a sum of distances from the newest.
    """

    def _mixes_periods(self, one_row: bool) -> bool:
        return one_row

    def _window(self, series: tf.Tensor, period: Any) -> tf.Tensor:
        if isinstance(period, int):
            return super()._window(series, period)
        reaches = np.tile(self.reach(period), series.shape[2] // len(period))
        return tf.where(np.arange(self.warmup, -1, -1)[:, None] <= reaches, series, series[:, -1:])


class Smoother:
    """Computes a `Recursive` layer's averages for one period and one chunk. Each call uses the next one's state."""

    def __init__(
        self, period: int, decay: float | tf.Tensor, states: Sequence[Average], age: Age, last: tf.Tensor
    ) -> None:
        self.period, self._decay = period, decay
        self._states, self._age, self._last = iter(states), age, last
        self.new_states: list[Average] = []

    def previous(self, x: tf.Tensor) -> tf.Tensor:
        """Return the layer's input one bar earlier."""
        return previous(x, self._last)

    def mean(self, x: tf.Tensor, after: int = 0) -> tf.Tensor:
        """Return the exponential average of x, seeded on the `period` rows that follow the first `after`."""
        return x - self._gap(x, self.period, self._decay, after)[0]

    def ema(self, x: tf.Tensor, period: int, after: int) -> tf.Tensor:
        """Return an EMA of x with another period than the layer's, seeded as in `mean`."""
        return x - self._gap(x, period, smoothing.ema_decay(period), after)[0]

    def spread(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return x - its average, and the variance about that average, by Welford's update."""
        gaps, (last, last_gap) = self._gap(x, self.period, self._decay, after=0)
        surprises = x - previous(x, last) + previous(gaps, last_gap)
        return gaps, self.mean(surprises * gaps)

    def _gap(self, x: tf.Tensor, period: int, decay: float | tf.Tensor, after: int) -> tuple[tf.Tensor, Average]:
        before = next(self._states)
        gaps, state = smoothing.gap(x, before, self._age.after(after), period, decay)
        self.new_states.append(state)
        return gaps, before


class Recursive(Bank):
    """A layer made of exponential averages. They are seeded only once the input's own warm-up is over."""

    _averages = 1
    _margin = 1.0  # how far the maths after the averages may magnify an error in them

    def _advance(self, x: tf.Tensor, smooth: Smoother) -> Result:
        """Compute the output for one period. Take exactly `_averages` averages from `smooth`, always in one order."""
        raise NotImplementedError

    def _decays(self) -> list[float | tf.Tensor]:
        """Return the decay for each period."""
        return [smoothing.ema_decay(period) for period in self._periods]

    def _slowest_decays(self) -> list[float]:
        """Return the decay that sets the lookback, for each period."""
        return self._decays()

    @property
    def lookback(self) -> float:
        pairs = zip(self._periods, self._slowest_decays(), strict=True)
        return max(self.reach(period) + smoothing.memory(decay, self._margin) for period, decay in pairs)

    def initial_state(self, batch_size: Size) -> State:
        seen, last = self._zeros(batch_size, width=1), self._zeros(batch_size)
        zeros = self._zeros(batch_size, width=len(self._groups(self._width)))
        return seen, last, (((zeros, zeros),) * self._averages,) * len(self._periods)

    def _state_of_period(self, state: State, index: int) -> State:
        seen, last, bank = state
        return seen, last, bank[index]

    @stateful
    def step(self, x: tf.Tensor, state: State) -> Step:
        seen, last, bank = state
        waits = np.array(self._input_warmups[: len(self._groups(x.shape[2]))], float)
        age = Age(seen - constant(waits, x), -int(waits.max()))
        last = tf.where(seen > 0, last, x[:, :1])
        smoothers = [Smoother(*each, age, last) for each in zip(self._periods, self._decays(), bank, strict=True)]
        results = [self._advance(x, smooth) for smooth in smoothers]
        bank = tuple(tuple(smooth.new_states) for smooth in smoothers)
        return self._join(results, x), (seen + tf.cast(size(x, 1), seen.dtype), x[:, -1:], bank)


class Exponential(Recursive):
    """A layer made of exponential averages with weight 2 / (period + 1), whose period may be learned."""

    def __init__(self, period: Periods, learn: bool = False, max_period: int | None = None, **kwargs: Any) -> None:
        """Set the period, and whether it is learned.

        Args:
            period: in bars, or a list of periods for a channel of each.
            learn: make each period a weight, which starts at the value given and trains with the model.
            max_period: the most that a learned period may reach, which keeps the lookback finite. The default is four
                times its first value.
        """
        super().__init__(period, **kwargs)
        if not isinstance(learn, bool):
            raise arguments.refusal(self, "learn", learn, "True or False; several periods go in a list, as [8, 32]")
        if learn and min(self._periods) < 2:
            raise arguments.refusal(self, "period", period, "at least 2 to be learned")
        if max_period is not None:
            if not learn:
                raise arguments.refusal(self, "max_period", max_period, "left out unless learn=True")
            max_period = arguments.whole(self, "max_period", max_period, least=max(self._periods) + 1)
        self.learn, self.max_period = learn, max_period

    def build(self, input_shape: Sequence[int | None]) -> None:
        super().build(input_shape)
        if self.learn:
            # float32 like the rest of a model's weights, since optimisers clip them all together.
            self.shifts = self.add_weight((len(self._periods),), "zeros", "float32", autocast=False, name="shifts")

    @property
    def current_periods(self) -> list[float]:
        """The periods as learned so far."""
        return [float(each) for each in (self._learned_periods() if self.learn and self.built else self._periods)]

    @property
    def _learns(self) -> bool:
        return self.learn

    @property
    def _limits(self) -> list[int]:
        return [self.max_period or MAX_PERIOD_FACTOR * period for period in self._periods]

    def _learned_periods(self) -> list[tf.Tensor]:
        shifts = tf.unstack(tf.cast(self.shifts, self.compute_dtype))
        return [
            1 + (limit - 1) * tf.sigmoid(math.log((first - 1) / (limit - first)) + shift)
            for first, limit, shift in zip(self._periods, self._limits, shifts, strict=True)
        ]

    def _decays(self) -> list[float | tf.Tensor]:
        return [smoothing.ema_decay(period) for period in (self._learned_periods() if self.learn else self._periods)]

    def _slowest_decays(self) -> list[float]:
        return [smoothing.ema_decay(period) for period in (self._limits if self.learn else self._periods)]


class Wilders(Recursive):
    """A layer made of Wilder's exponential averages, with weight 1 / period."""

    def __init__(self, period: Periods = 14, **kwargs: Any) -> None:
        """Set the period.

        Args:
            period: in bars, or a list of periods for a channel of each.
        """
        super().__init__(period, **kwargs)

    def _decays(self) -> list[float | tf.Tensor]:
        return [1 - 1 / period for period in self._periods]
