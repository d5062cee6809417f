"""The cells that Keras lacks."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class DenseCell(keras.layers.Dense):
    """A layer of a feed-forward core: a cell that remembers nothing."""

    state_size = ()

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        return super().call(x), ()

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        super().build(x_shape)


class LayerNormLSTMCell(keras.layers.Layer):
    """An LSTM that normalises each gate's input, and its state on the way out (Ba, Kiros and Hinton, 2016)."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.state_size = units, (units, units)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.kernel = self.add_weight((x_shape[-1] + self.units, 4 * self.units), "glorot_uniform", name="kernel")
        self.gain = self.add_weight((5, self.units), "ones", name="gain")
        self.shift = self.add_weight((5, self.units), "zeros", name="shift")

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        h, c = states
        gates = tf.split(tf.concat([x, h], axis=-1) @ self.kernel, 4, axis=-1)
        admit, forget, candidate, emit = (self._normalise(gate, index) for index, gate in enumerate(gates))
        c = tf.sigmoid(forget + 1) * c + tf.sigmoid(admit) * tf.tanh(candidate)
        h = tf.sigmoid(emit) * tf.tanh(self._normalise(c, 4))
        return h, (h, c)

    def _normalise(self, x: tf.Tensor, index: int) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, axes=[-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * self.gain[index] + self.shift[index]
