"""A tree of convolutions over a window, which is also a dilated convolution along the series.

Both compute `elu([older, newer] @ kernel + bias)`, with a kernel [2 * C, F].
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from btprep._runtime.graphs import dense, fold, kernel_gradient, sizes_of, swap_time, with_gradient
from btprep._runtime.settings import Count, Settings, Window
from btprep.errors import ConfigError


class CausalConvSettings(Settings, title="CausalConv"):
    """The arguments of `CausalConv`, checked."""

    window: Window = 32
    """The bars of features behind each decision."""
    filters: Count = 32
    """The width of each level of the encoder, and of its output."""


@keras.saving.register_keras_serializable(package="btprep")
class CausalConv(keras.layers.Layer):
    """Encodes a window of bars with a tree of convolutions, `[B, W, C] -> [B, filters]`. It is the default encoder.

    It merges neighbouring positions in pairs, level by level, until one is left. Each merge is added to the newer of
    its pair, which carries the latest bar through a deep tree. A window that is no power of two gets one tree over its
    oldest bars, the same tree over its newest, and a last merge of the two.

    Args:
        window: `W`, the bars of features behind each decision.
        filters: the width of each level, and of the output.

    Example:
        bp.RecurrentPolicy(encoder=bp.encoders.CausalConv(window=128, filters=32))
    """

    def __init__(self, window: int = 32, filters: int = 32, **kwargs: Any) -> None:
        settings = CausalConvSettings(window=window, filters=filters)
        super().__init__(**kwargs)
        self.window, self.filters = settings.window, settings.filters
        self._depth = self.window.bit_length() - 1
        self._span = 2**self._depth
        # Where the trees start in the window. A single bar is merged with itself.
        self._trees = (0,) if self._span == self.window > 1 else (0, self.window - self._span)
        self.levels = self._depth + len(self._trees) - 1

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.input_spec = keras.InputSpec(axes={-1: input_shape[-1]})
        self.kernels, self.biases = [], []
        for level in range(self.levels):
            # Residual levels start small, so that a deep tree starts close to its first level.
            width, scale = (self.filters, 0.01) if level else (input_shape[-1], 1.0)
            start = keras.initializers.VarianceScaling(scale)
            self.kernels.append(self.add_weight((2 * width, self.filters), start, name=f"kernel_{level}"))
            self.biases.append(self.add_weight((self.filters,), "zeros", name=f"bias_{level}"))

    def call(self, windows: tf.Tensor) -> tf.Tensor:
        if len(windows.shape) != 3 or windows.shape[1] not in (None, self.window):
            raise ConfigError(
                f"CausalConv takes [B, {self.window}, C], but got {list(windows.shape)}. "
                "For every window of a longer series, call encode_series."
            )
        x = tf.concat([windows[:, first : first + self._span] for first in self._trees], axis=1)
        for level in range(self.levels):
            x = self._merge(level, x[:, 0::2], x[:, 1::2])
        return x[:, 0]

    def encode_series(self, series: tf.Tensor) -> tf.Tensor:
        """Encode every window, [B, N, C] -> [B, N - W + 1, filters]. Row n sees bars n to n + W - 1."""
        series = tf.cast(series, self.compute_dtype)
        if not self.built:
            self.build(series.shape)
        steps = None if series.shape[1] is None else series.shape[1] - self.window + 1
        if steps is not None and steps < 1:
            raise ConfigError(f"The series has {series.shape[1]} bars, fewer than one window of {self.window}.")

        # Time first and flat, so that a shift is a contiguous slice. XLA would recompute each level across a reshape.
        batch, level = sizes_of(series)[0], 0
        x = fold(swap_time(series))
        while level < self._depth and (steps is None or 2**level < steps):
            x = self._merge_along(level, x, gap=2**level * batch)
            level += 1
        x = tf.reshape(x, [sizes_of(series)[1] - 2**level + 1, batch, x.shape[-1]])

        # Past this dilation most positions feed no output. Keep the blocks that do, and merge those in pairs.
        blocks = tf.concat([self._blocks(x[first:], 2**level, tf.shape(series)[1]) for first in self._trees], axis=0)
        for upper in range(level, self.levels):
            pairs = tf.reshape(blocks, tf.concat([[-1, 2], tf.shape(blocks)[1:]], axis=0))
            blocks = self._merge(upper, pairs[:, 0], pairs[:, 1])
        return tf.transpose(blocks[0], [1, 0, 2])

    def _blocks(self, x: tf.Tensor, stride: int, bars: tf.Tensor) -> tf.Tensor:
        """Cut one block of T positions for each of a tree's K nodes at this stride: [N, B, C] -> [K, T, B, C]."""
        steps, count = bars - self.window + 1, self._span // stride
        if count == 1:
            return x[None, :steps]
        x = x[: self._span]
        padded = tf.pad(x, [[0, self._span - x.shape[0]], [0, 0], [0, 0]])
        return tf.reshape(padded, [count, stride, -1, x.shape[-1]])[:, :steps]

    def _merge(self, level: int, older: tf.Tensor, newer: tf.Tensor) -> tf.Tensor:
        merged = merge(older, newer, self.kernels[level], self.biases[level])
        return newer + merged if level else merged

    def _merge_along(self, level: int, x: tf.Tensor, gap: int | tf.Tensor) -> tf.Tensor:
        if level == 0:
            return self._merge(level, x[:-gap], x[gap:])
        return add_merges(x, gap, self.kernels[level], self.biases[level])

    def compute_output_shape(self, input_shape: tuple[int | None, ...]) -> tuple[int | None, int]:
        return input_shape[0], self.filters

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {"window": self.window, "filters": self.filters}


def merge(older: tf.Tensor, newer: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Merge two positions with one dense layer, [..., C] and [..., C] -> [..., F]."""
    return _elu(dense(tf.concat([older, newer], axis=-1), kernel) + bias)


def add_merges(x: tf.Tensor, gap: int | tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    """Apply one residual level along a series: x[gap:] + merge(x[:-gap], x[gap:]), [N, F] -> [N - gap, F].

    Each row is projected once for both of its roles, and the backward pass needs only the input and the output. So no
    pairs are laid out or kept, and a long series stays in the processor's cache.
    """

    @with_gradient
    def level(x: tf.Tensor, kernels: tf.Tensor, bias: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        as_older, as_newer = tf.split(x @ kernels, 2, axis=-1)
        y = x[gap:] + _elu(as_older[:-gap] + as_newer[gap:] + bias)

        def gradient(dy: tf.Tensor) -> tuple[tf.Tensor, ...]:
            dz = dy * tf.minimum(y - x[gap:] + 1, 1)  # ELU's derivative, from its output
            nothing = tf.zeros_like(x[:gap])
            padded = tf.concat([nothing, dz, nothing], axis=0)
            d_roles = tf.concat([padded[gap:], padded[:-gap]], axis=-1)
            dx = d_roles @ tf.transpose(kernels) + tf.concat([nothing, dy], axis=0)
            return dx, kernel_gradient(x, d_roles), tf.reduce_sum(dz, axis=0)

        return y, gradient

    return level(x, tf.concat(tf.split(kernel, 2), axis=1), bias)


def _elu(z: tf.Tensor) -> tf.Tensor:
    """Compute ELU with exp. `tf.nn.elu` calls expm1, which takes twice as long under XLA."""
    return tf.where(z > 0, z, tf.exp(tf.minimum(z, 0)) - 1)
