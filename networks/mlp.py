"""Dense layers over the flattened window: the baseline that other encoders should beat.

In a config: encoder = { name = "mlp", window = 16, units = [64, 32] }
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="networks")
class MLP(keras.layers.Layer):
    """[B, W, C] -> [B, units[-1]]: a dense layer with ELU for each of `units`."""

    def __init__(self, window: int = 32, units: Sequence[int] = (32,), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = window
        flatten = keras.layers.Flatten("channels_last")
        self.stack = keras.Sequential([flatten, *(keras.layers.Dense(n, "elu") for n in units)])

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.stack.build(input_shape)

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return self.stack(windows)
