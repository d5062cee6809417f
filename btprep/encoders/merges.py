"""One level of `CausalConv`, in a plain form and in a faster one for a series.

Both compute `elu([older, newer] @ kernel + bias)`, with a kernel [2 * C, F].
"""

from collections.abc import Callable

import tensorflow as tf

from btprep.gradients import kernel_gradient, with_gradient
from btprep.graphs import dense


def merge(older: tf.Tensor, newer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """[..., C] and [..., C] -> [..., F]."""
    return _elu(dense(tf.concat([older, newer], axis=-1), kernel) + bias)


def add_merges(x: tf.Tensor, gap: int | tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """x[gap:] + merge(x[:-gap], x[gap:]), [N, F] -> [N - gap, F].

    Each row is projected once for both of its roles, and the backward pass needs only the input and the output. So no
    pairs are laid out or kept, and a long series stays in the processor's cache.
    """

    @with_gradient
    def level(x: tf.Tensor, kernels: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        as_older, as_newer = tf.split(x @ kernels, 2, axis=-1)
        y = x[gap:] + _elu(as_older[:-gap] + as_newer[gap:] + bias)

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            dz = dy * tf.minimum(y - x[gap:] + 1, 1)  # ELU's slope, from its output
            nothing = tf.zeros_like(x[:gap])
            padded = tf.concat([nothing, dz, nothing], axis=0)
            d_roles = tf.concat([padded[gap:], padded[:-gap]], axis=-1)
            dx = d_roles @ tf.transpose(kernels) + tf.concat([nothing, dy], axis=0)
            return dx, kernel_gradient(x, d_roles), tf.reduce_sum(dz, axis=0)

        return y, gradient

    return level(x, tf.concat(tf.split(kernel, 2), axis=1), bias)


def _elu(z: tf.Tensor) -> tf.Tensor:
    """`tf.nn.elu` calls expm1, which XLA takes twice as long over."""
    return tf.where(z > 0, z, tf.exp(tf.minimum(z, 0)) - 1)
