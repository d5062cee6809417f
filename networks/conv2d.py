"""A strided 2D convolution, which reads a window as an image of time by channel.

It suits features that are one bank of periods, whose neighbouring channels are alike.
In a config: encoder = { name = "conv2d", window = 64 }
"""

from functools import partial
from typing import Any

import keras
import tensorflow as tf


@keras.saving.register_keras_serializable(package="networks")
class StridedConv2D(keras.layers.Layer):
    """[B, W, C] -> [B, units + C]: two strided convolutions and a dense layer, beside the newest bar."""

    def __init__(self, window: int = 32, filters: int = 8, units: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.window = window
        convolution = partial(keras.layers.Conv2D, filters, (4, 3), (4, 2), "same", "channels_last", activation="elu")
        layers = [convolution(), convolution(), keras.layers.Flatten("channels_last"), keras.layers.Dense(units, "elu")]
        self.image = keras.Sequential(layers)

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.image.build((*input_shape, 1))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        # Strides blur the newest bar with its neighbours, so it is also passed on as it is.
        return tf.concat([self.image(windows[..., None]), windows[:, -1]], axis=-1)
