"""Instance normalisation, as in RevIN (Kim et al., 2022), in front of any encoder.

Each window is standardised by its own mean and spread. A forecaster would put those back on its output; a policy has no
such output, so they are passed on beside the encoding. They span the window, so this runs per window.
In a config: encoder = { name = "revin", encoder = { name = "causal_conv", window = 64 } }
"""

from typing import Any

import keras
import tensorflow as tf

from btprep.encoders import CausalConv


@keras.saving.register_keras_serializable(package="networks")
class RevIN(keras.layers.Layer):
    """[B, W, C] -> [B, D + 2 * C]: the encoding of the standardised window, beside its means and spreads."""

    def __init__(self, encoder: keras.Layer | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.encoder = CausalConv() if encoder is None else encoder
        self.window = getattr(self.encoder, "window", None)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.gain = self.add_weight(input_shape[-1:], "ones", name="gain")
        self.shift = self.add_weight(input_shape[-1:], "zeros", name="shift")
        self.encoder(keras.Input(input_shape[1:]))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(windows, axes=[1], keepdims=True)
        spread = tf.sqrt(variance + 1e-6 * mean**2 + 1e-12)  # guarded under the root, and in proportion to the level
        encoding = self.encoder((windows - mean) / spread * self.gain + self.shift)
        return tf.concat([encoding, tf.asinh(mean[:, 0]), tf.asinh(spread[:, 0])], axis=-1)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "encoder": self.encoder}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "RevIN":
        return cls(**keras.saving.deserialize_keras_object(config))
