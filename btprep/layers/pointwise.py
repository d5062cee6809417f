"""Layers that look at one bar alone."""

import math
from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import POSITIVE, CausalLayer, State, Step, register
from btprep.layers.maths import guards, logic


class Pointwise(CausalLayer):
    """A layer whose output for each series depends only on that series at the same bar."""

    _is_channelwise = True


@register("log")
class Log(Pointwise):
    """The natural logarithm.

    In an expression it is `log(x)`.
    """

    _needs = POSITIVE

    def step(self, x: tf.Tensor, state: State) -> Step:
        return guards.log(x), state


@register("signed_log")
class SignedLog(Pointwise):
    """sign(x) * log(1 + |x|), which tames a heavy tail on either side of 0.

    In an expression it is `signed_log(x)`.
    """

    def step(self, x: tf.Tensor, state: State) -> Step:
        sign = 1 - 2 * tf.cast(x < 0, x.dtype)  # tf.sign would make the gradient at 0 vanish
        return sign * tf.math.log1p(sign * x), state


@register("squash")
class Squash(Pointwise):
    """tanh(x), which lies between -1 and 1.

    In an expression it is `squash(x)`.
    """

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.tanh(x), state


@register("abs")
class Abs(Pointwise):
    """The absolute value.

    In an expression it is `abs(x)`.
    """

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.abs(x), state


@register("clip")
class Clip(Pointwise):
    """x, kept between `low` and `high`.

    In an expression it is `clip(x, low, high)`.

    Args:
        low: the least value.
        high: the greatest.
    """

    def __init__(self, low: float, high: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.low = arguments.number(self, "low", low)
        self.high = arguments.number(self, "high", high, above=self.low)

    def step(self, x: tf.Tensor, state: State) -> Step:
        return tf.minimum(tf.maximum(x, guards.constant(self.low, x)), guards.constant(self.high, x)), state


@register("sign")
class Sign(Pointwise):
    """1 where x is positive, -1 where it is negative, and 0 where it is 0.

    In an expression it is `sign(x)`.
    """

    def step(self, x: tf.Tensor, state: State) -> Step:
        return logic.sign(tf.cast(x, self.compute_dtype)), state


@register("exp")
class Exp(Pointwise):
    """e to the power of x.

    In an expression it is `exp(x)`.
    """

    _needs, _operands = "values of at most 709, or the result overflows", ("exponent",)

    def step(self, x: tf.Tensor, state: State) -> Step:
        return guards.exp(tf.cast(x, self.compute_dtype)), state


@register("sqrt")
class Sqrt(Pointwise):
    """The square root. Its gradient at 0 is taken as 0.

    In an expression it is `sqrt(x)`.
    """

    _needs = "values that are not negative"

    def step(self, x: tf.Tensor, state: State) -> Step:
        x = tf.cast(x, self.compute_dtype)
        return tf.where(x >= 0, guards.root(x), guards.constant(math.nan, x)), state


@register("maximum")
class Maximum(Pointwise):
    """The greater of two series, bar by bar.

    In an expression it is `maximum(a, b)`.
    """

    arity, _operands = 2, ("a", "b")

    def step(self, x: tf.Tensor, state: State) -> Step:
        a, b = tf.split(x, 2, axis=2)
        return logic.keep_blanks(tf.maximum(a, b), a, b), state


@register("minimum")
class Minimum(Pointwise):
    """The lesser of two series, bar by bar.

    In an expression it is `minimum(a, b)`.
    """

    arity, _operands = 2, ("a", "b")

    def step(self, x: tf.Tensor, state: State) -> Step:
        a, b = tf.split(x, 2, axis=2)
        return logic.keep_blanks(tf.minimum(a, b), a, b), state


@register("where")
class Where(Pointwise):
    """a where the condition is not 0, and b where it is. A blank in the one that is not taken does no harm.

    In an expression it is `where(condition, a, b)`.
    """

    arity, _operands, _hides_blanks = 3, ("condition", "a", "b"), True

    def step(self, x: tf.Tensor, state: State) -> Step:
        condition, a, b = tf.split(x, 3, axis=2)
        return logic.keep_blanks(tf.where(logic.true(condition), a, b), condition), state
