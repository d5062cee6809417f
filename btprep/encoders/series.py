"""Encoding every window of a series: in one pass of a causal model, or one window at a time."""

from typing import Any

import keras
import tensorflow as tf

from btprep.errors import ConfigError


@keras.saving.register_keras_serializable(package="btprep")
class SeriesEncoder(keras.layers.Layer):
    """An encoder made of a causal `model`, `[B, N, C] -> [B, N, D]`. A window's encoding is the model's last row.

    If no row of the model reaches back further than one window, a single pass along the series gives every encoding.
    The agent checks that, and otherwise runs the model on each window.

    Args:
        model: a Keras layer or model in which no row depends on a later one.
        window: the bars behind each decision.

    Example:
        model = keras.Sequential([keras.layers.Conv1D(16, 2, padding="causal", dilation_rate=n) for n in (1, 2, 4)])
        bp.RecurrentPolicy(encoder=bp.encoders.SeriesEncoder(model, window=8))
    """

    def __init__(self, model: keras.Layer, window: int, **kwargs: Any) -> None:
        if not isinstance(model, keras.Layer) or not isinstance(window, int) or window < 1:
            raise ConfigError(f"SeriesEncoder takes a Keras model and a whole window, not {model!r} and {window!r}.")
        super().__init__(**kwargs)
        self.model, self.window = model, window

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        try:
            self.model(keras.Input((None, input_shape[-1])))
        except (TypeError, ValueError):  # it needs to know the length, so it will run per window
            self.model(keras.Input((self.window, input_shape[-1])))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return self.model(windows)[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        # Counted from the end, since a model that pads nothing gives fewer rows than it takes.
        return self.model(series)[:, self.window - 1 - tf.shape(series)[1] :]

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"model": self.model, "window": self.window}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "SeriesEncoder":
        return cls(**keras.saving.deserialize_keras_object(config))


@keras.saving.register_keras_serializable(package="btprep")
class LastBar(keras.layers.Layer):
    """The encoder behind `encoder="none"`: it hands on the newest row of features."""

    window = 1

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        return windows[:, -1]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        return series


def encode_windows(encoder: keras.Layer, x: tf.Tensor, window: int) -> tf.Tensor:
    """Encode every window on its own, [B, N, C] -> [B, N - W + 1, D]."""
    steps = tf.shape(x)[1] - window + 1
    windows = tf.gather(x, tf.range(steps)[:, None] + tf.range(window), axis=1)
    encodings = encoder(tf.reshape(windows, [-1, window, x.shape[-1]]))
    return tf.reshape(encodings, [tf.shape(x)[0], steps, encodings.shape[-1]])
