"""Attention across the assets of a portfolio, for `Policy(cross_asset=...)`.

Each asset looks at the others that have a bar. With `embed={"symbol": 8}` it can learn which particular ones to follow.
In a config: cross_asset = { name = "asset_attention", heads = 2 }
"""

from typing import Any

import keras
import tensorflow as tf

SHARPNESS = 6.0  # times the cosine of a query and a key. Plain products start so small that attention is slow to form.


@keras.saving.register_keras_serializable(package="networks")
class AssetAttention(keras.layers.Layer):
    """[B, A, D] -> [B, A, D + heads * width]: each asset's own state, beside what it gathers from the others."""

    def __init__(self, heads: int = 1, width: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.heads, self.width, self.supports_masking = heads, width, True
        self.projection = keras.layers.Dense(3 * heads * width, use_bias=False)

    def build(self, x_shape: tuple[int | None, ...]) -> None:
        self.projection.build(x_shape)

    def call(self, x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        others = tf.cast(mask, x.dtype)[:, None, :] * (1 - tf.eye(x.shape[1]))  # [B, A, A]
        parts, gathered = iter(tf.split(self.projection(x), 3 * self.heads, axis=-1)), []
        for query, key, value in zip(parts, parts, parts, strict=True):
            scores = SHARPNESS * tf.matmul(_unit(query), _unit(key), transpose_b=True)
            gathered.append(tf.nn.softmax(scores - 1e9 * (1 - others)) * others @ value)
        return tf.concat([x, *gathered], axis=-1)


def _unit(x: tf.Tensor) -> tf.Tensor:
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, axis=-1, keepdims=True) + 1e-6)
