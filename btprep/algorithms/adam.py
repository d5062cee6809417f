"""Adam on one flat vector of weights, as a pure function.

An update then has a few arguments, however many layers there are. It changes no variable, so
the policy's weights move once a round, in `commit`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from btprep.errors import ConfigError

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-5

Terms = dict[str, tf.Tensor]  # scalars, among them "loss"


class Descent(NamedTuple):
    weights: tf.Tensor
    mean: tf.Tensor  # of recent gradients
    square: tf.Tensor  # the mean of their squares
    updates: tf.Tensor


def adam_step(before: Descent, gradient: tf.Tensor, learning_rate: tf.Tensor, max_norm: float) -> Descent:
    """weights -= learning_rate * mean / sqrt(square), both corrected for their start at zero."""
    gradient *= max_norm / tf.maximum(tf.norm(gradient), max_norm)
    mean = BETA_1 * before.mean + (1 - BETA_1) * gradient
    square = BETA_2 * before.square + (1 - BETA_2) * gradient**2
    updates = before.updates + 1
    size = learning_rate * tf.sqrt(1 - BETA_2**updates) / (1 - BETA_1**updates)
    return Descent(before.weights - size * mean / (tf.sqrt(square) + EPSILON), mean, square, updates)


class Adam:
    def __init__(self, weights: Sequence[keras.Variable], max_norm: float) -> None:
        if not weights:
            raise ConfigError(
                "Every weight of the policy is frozen. Set trainable = True on the parts that should learn."
            )
        self._weights, self._max_norm = list(weights), max_norm
        self._sizes = [int(np.prod(weight.shape)) for weight in weights]
        shapes = {"mean": [sum(self._sizes)], "square": [sum(self._sizes)], "updates": []}
        self.variables = [keras.Variable(tf.zeros(shape), trainable=False, name=name) for name, shape in shapes.items()]
        self.begin = tf.function(self._read, autograph=False).get_concrete_function()
        self.commit = tf.function(self._write, autograph=False).get_concrete_function(self.begin())

    def slope(self, weights: tf.Tensor, loss: Callable[[], Terms]) -> tuple[tf.Tensor, Terms]:
        """The gradient of `loss`, which is evaluated as if the layers held `weights`, and its terms."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            with self.holding(weights):
                terms = loss()
        return tape.gradient(terms["loss"], weights), terms

    def step(self, before: Descent, gradient: tf.Tensor, learning_rate: tf.Tensor) -> Descent:
        return adam_step(before, gradient, learning_rate, self._max_norm)

    def holding(self, flat: tf.Tensor) -> keras.StatelessScope:
        """A block in which the layers act as if they held the weights `flat`."""
        return keras.StatelessScope(self._paired_with(flat))

    def _read(self) -> Descent:
        flat = tf.concat([tf.reshape(tf.cast(weight, tf.float32), [-1]) for weight in self._weights], axis=0)
        return Descent(flat, *(tf.identity(variable.value) for variable in self.variables))

    def _write(self, descent: Descent) -> None:
        for variable, value in [*self._paired_with(descent.weights), *zip(self.variables, descent[1:], strict=True)]:
            variable.assign(value)

    def _paired_with(self, flat: tf.Tensor) -> list[tuple[keras.Variable, tf.Tensor]]:
        pieces = zip(self._weights, tf.split(flat, self._sizes), strict=True)
        return [(weight, tf.cast(tf.reshape(piece, weight.shape), weight.dtype)) for weight, piece in pieces]
