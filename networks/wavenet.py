"""Gated, dilated causal convolutions on a residual path, after WaveNet (van den Oord et al., 2016).

In a config: encoder = { name = "wavenet", window = 128 }
"""

from typing import Any

import keras
import tensorflow as tf

from btprep import ConfigError


@keras.saving.register_keras_serializable(package="networks")
class WaveNet(keras.layers.Layer):
    """[B, W, C] -> [B, filters]: gated levels with doubling dilations, which together reach one window."""

    def __init__(self, window: int = 32, filters: int = 32, **kwargs: Any) -> None:
        if not all(isinstance(size, int) and size >= 2 for size in (window, filters)):
            raise ConfigError(f"WaveNet needs a whole window and filters of 2 or more, not {window!r} and {filters!r}.")
        super().__init__(**kwargs)
        self.window, self.filters = window, filters
        # Dilations double, and the last is cut short so that together they reach exactly one window.
        self.dilations = [min(2**level, window - 2**level) for level in range((window - 1).bit_length())]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.entry = keras.layers.Dense(self.filters)
        self.gates = [keras.layers.Dense(2 * self.filters) for _ in self.dilations]
        self.entry.build(input_shape)
        for gate in self.gates:
            gate.build((None, 2 * self.filters))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return self.encode_series(windows)[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        """Encode every window, [B, N, C] -> [B, N - W + 1, filters]. With no padding, each level is shorter."""
        x = self.entry(series)
        for dilation, gate in zip(self.dilations, self.gates, strict=True):
            older, newer = x[:, :-dilation], x[:, dilation:]
            signal, opening = tf.split(gate(tf.concat([older, newer], axis=-1)), 2, axis=-1)
            x = newer + tf.tanh(signal) * tf.sigmoid(opening)
        return x
