"""A small causal transformer over patches of bars. Its position embedding makes it run per window.

In a config: encoder = { name = "transformer", window = 64, patch = 8 }
"""

from typing import Any

import keras
import tensorflow as tf

from btprep import ConfigError


class Block(keras.layers.Layer):
    """[B, N, width] -> [B, N, width]: causal self-attention and then an MLP, each normalised first and residual."""

    def __init__(self, width: int, heads: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.attention = keras.layers.MultiHeadAttention(heads, width // heads)
        self.mlp = keras.Sequential([keras.layers.Dense(2 * width, "relu"), keras.layers.Dense(width)])
        self.norms = [keras.layers.LayerNormalization() for _ in range(2)]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        self.attention.build(input_shape, input_shape)
        for layer in (self.mlp, *self.norms):
            layer.build(input_shape)

    def call(self, x: tf.Tensor) -> tf.Tensor:
        normalised = self.norms[0](x)
        x += self.attention(normalised, normalised, use_causal_mask=True)
        return x + self.mlp(self.norms[1](x))


@keras.saving.register_keras_serializable(package="networks")
class Transformer(keras.layers.Layer):
    """[B, W, C] -> [B, width]: `depth` blocks over patches of `patch` bars, read at the newest patch."""

    def __init__(
        self, window: int = 32, patch: int = 8, width: int = 32, heads: int = 2, depth: int = 1, **kwargs: Any
    ) -> None:
        if window % patch:
            raise ConfigError(f"A window of {window} bars does not divide into patches of {patch}. Change either.")
        super().__init__(**kwargs)
        self.window, self.patch, self.width = window, patch, width
        self.embedding = keras.layers.Dense(width)
        self.blocks = [Block(width, heads) for _ in range(depth)]

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.embedding.build((None, None, self.patch * input_shape[-1]))
        self.positions = self.add_weight((self.window // self.patch, self.width), "random_normal", name="positions")
        for block in self.blocks:
            block.build((None, *self.positions.shape))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        patches = tf.reshape(windows, [-1, self.window // self.patch, self.patch * windows.shape[-1]])
        x = self.embedding(patches) + self.positions
        for block in self.blocks:
            x = block(x)
        return x[:, -1]
