"""An encoder that weighs its features at each bar, after the Temporal Fusion Transformer (Lim et al., 2021).

It reads the newest bar alone, so it leaves time to the LSTM that follows it.
In a config: encoder = { name = "variable_selection", units = 16 }
"""

from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="networks")
class VariableSelection(keras.layers.Layer):
    """Maps each feature to `units` numbers of its own, and averages those with weights that depend on all features."""

    window = 1

    def __init__(self, units: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units = units

    def build(self, input_shape: tuple[Any, ...]) -> None:
        channels = input_shape[-1]
        self.slopes = self.add_weight((channels, self.units), keras.initializers.RandomNormal(0, 1), name="slopes")
        self.biases = self.add_weight((channels, self.units), "zeros", name="biases")
        logits = keras.layers.Dense(channels, kernel_initializer=keras.initializers.VarianceScaling(0.01))
        self.chooser = keras.Sequential([keras.layers.Dense(self.units, "elu"), logits])
        self.chooser.build((None, None, channels))

    def selection(self, series: tf.Tensor) -> tf.Tensor:
        """Return the weight of each feature, [B, N, C] -> [B, N, C]. The weights of a bar add up to 1."""
        return tf.nn.softmax(self.chooser(series))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return self.encode_series(windows)[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        own = tf.nn.relu(self.slopes * series[..., None] + self.biases)
        return tf.reduce_sum(own * self.selection(series)[..., None], axis=-2) * series.shape[-1] ** 0.5
