"""Layers that look at one bar alone."""

import tensorflow as tf

from btprep.layers.base import CausalLayer, State
from btprep.layers.maths import guards
from btprep.layers.registry import register


@register("log")
class Log(CausalLayer):
    """The natural logarithm."""

    def step(self, x: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        return guards.log(x), state
