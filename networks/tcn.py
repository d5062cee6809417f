"""A residual temporal convolutional network (Bai, Kolter and Koltun, 2018), made of Keras's own causal Conv1D.

In a config: encoder = { name = "tcn", window = 128 }
"""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="networks")
class TCN(keras.layers.Layer):
    """[B, W, C] -> [B, filters]: residual blocks of dilated convolutions, which together reach one window."""

    def __init__(self, window: int = 32, filters: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window, self.filters = window, filters
        self.entry = keras.layers.Dense(filters)
        # Dilations double, and the last is cut short so that together they reach exactly one window.
        self.blocks = [self._block(min(2**n, window - 2**n)) for n in range((window - 1).bit_length())]

    def _block(self, dilation: int) -> keras.Sequential:
        small = keras.initializers.VarianceScaling(0.1)  # so that a deep stack starts close to its input
        wide = keras.layers.Conv1D(
            self.filters, 2, padding="causal", data_format="channels_last", dilation_rate=dilation, activation="relu"
        )
        return keras.Sequential([wide, keras.layers.Dense(self.filters, kernel_initializer=small)])

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.entry.build(input_shape)
        for block in self.blocks:
            block.build((None, None, self.filters))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return self.encode_series(windows)[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        """Encode every window, [B, N, C] -> [B, N - W + 1, filters]. Rows that saw the padding are left out."""
        x = self.entry(series)
        for block in self.blocks:
            x += block(x)
        return x[:, self.window - 1 :]
