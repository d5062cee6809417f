"""A convolution finds local patterns, and the newest one attends to all of those in the window.

In a config: encoder = { name = "conv_attention", window = 64 }
"""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="networks")
class ConvAttention(keras.layers.Layer):
    """[B, W, C] -> [B, 2 * filters]: the newest pattern of `width` bars, beside what it gathers from the window."""

    def __init__(self, window: int = 32, filters: int = 32, width: int = 4, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window, self.filters, self.width = window, filters, width
        self.patterns = keras.layers.Conv1D(
            filters, width, padding="causal", data_format="channels_last", activation="elu"
        )
        self.query = keras.layers.Dense(filters, use_bias=False)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.patterns.build(input_shape)
        self.query.build((None, self.filters))
        self.by_age = self.add_weight((self.window,), "zeros", name="by_age")  # attention's own sense of position

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        x = self.patterns(windows)
        newest = x[:, -1]
        scores = tf.reduce_sum(x * self.query(newest)[:, None], axis=-1) / self.filters**0.5 + self.by_age
        return tf.concat([newest, tf.reduce_sum(x * tf.nn.softmax(scores)[..., None], axis=1)], axis=-1)
