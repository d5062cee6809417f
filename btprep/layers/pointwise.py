"""Layers that look at one bar alone."""

from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import POSITIVE, CausalLayer, State, Step, register
from btprep.layers.maths import guards


@register("log")
class Log(CausalLayer):
    """The natural logarithm."""

    _needs = POSITIVE

    def step(self, x: tf.Tensor, state: State) -> Step:
        return guards.log(x), state


@register("signed_log")
class SignedLog(CausalLayer):
    """sign(x) * log(1 + |x|), which tames a heavy tail on either side of 0."""

    def step(self, x: tf.Tensor, state: State) -> Step:
        sign = 1 - 2 * tf.cast(x < 0, x.dtype)  # tf.sign would make the gradient at 0 vanish
        return sign * tf.math.log1p(sign * x), state


@register("squash")
class Squash(CausalLayer):
    """tanh(x), which lies between -1 and 1."""

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.tanh(x), state


@register("abs")
class Abs(CausalLayer):
    """|x|."""

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.abs(x), state


@register("clip")
class Clip(CausalLayer):
    """x, kept between `low` and `high`."""

    def __init__(self, low: float, high: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.low = arguments.number(self, "low", low)
        self.high = arguments.number(self, "high", high, above=self.low)

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.minimum(tf.maximum(x, guards.constant(self.low, x)), guards.constant(self.high, x)), state
