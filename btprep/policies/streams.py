"""A market stream: features along the bars, then an encoder over windows of them."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from btprep.encoders.windows import encode_windows
from btprep.errors import ConfigError
from btprep.layers import Features


class Stream(keras.layers.Layer):
    """Raw columns [B, N, C] -> encodings [B, N - W + 1, D]."""

    def __init__(self, expressions: Sequence[str], encoder: keras.Layer, window: int, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.expressions, self.encoder, self.window = tuple(expressions), encoder, window

    def build_for(self, columns: Sequence[str]) -> None:
        self.features = Features(self.expressions, columns, name="features")
        self.features(keras.Input((None, len(columns)), dtype="float64"))
        windows = keras.Input((self.window, len(self.features.channel_names)))
        shape = list(getattr(self.encoder(windows), "shape", ()))
        if len(shape) != 2 or shape[1] is None:
            raise ConfigError(
                f"The encoder {self.encoder.name!r} must turn [B, {self.window}, {windows.shape[2]}] into [B, D], "
                f"but it gives {shape}. End it with pooling or Flatten."
            )
        self.width = shape[1]
        self.built = True

    @property
    def reach(self) -> int:
        """The cached rows that `encode` needs before its first step."""
        return self.features.lead_in + self.window - 1

    @property
    def warmup(self) -> int:
        """The bars before the first whose window holds no warm-up."""
        return max(self.features.warmup + self.window - 1, self.reach)

    def call(self, columns: tf.Tensor) -> tf.Tensor:
        return self._encode_channels(self.features(columns))

    def encode(self, cached: tf.Tensor) -> tf.Tensor:
        """`call`, from a stretch of what the features cached: [B, reach + T, K] -> [B, T, D]."""
        return self._encode_channels(self.features.finish(cached)[:, self.features.lead_in :])

    def _encode_channels(self, channels: tf.Tensor) -> tf.Tensor:
        channels = tf.cast(channels, tf.float32)
        with tf.name_scope("encoder"):
            if hasattr(self.encoder, "encode_series"):
                return self.encoder.encode_series(channels)
            return encode_windows(self.encoder, channels, self.window)
