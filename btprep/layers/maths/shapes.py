"""Cutting and shifting along the bar axis, whether or not its length is known when tracing."""

from typing import TypeAlias

import numpy as np
import tensorflow as tf

Size: TypeAlias = int | tf.Tensor

# The operations that move or select values without computing new ones.
_REARRANGING = {"Identity", "EnsureShape", "ExpandDims", "Reshape", "Squeeze", "StridedSlice", "GatherV2"}


def size(x: tf.Tensor, axis: int) -> Size:
    """Return the length of an axis: a number if it is known when tracing, and otherwise a tensor."""
    known = x.shape[axis]
    return tf.shape(x)[axis] if known is None else known


def newest(x: tf.Tensor, count: Size) -> tf.Tensor:
    """Return the last `count` rows, which may be none."""
    return x[:, size(x, 1) - count :]


def previous(x: tf.Tensor, before: tf.Tensor) -> tf.Tensor:
    """Return x[n - 1], where `before`, [B, 1, C], is the row ahead of the first."""
    return tf.concat([before, x[:, :-1]], axis=1)


def delay(x: tf.Tensor, lag: int) -> tf.Tensor:
    """Return x[n - lag], with zeros ahead of the first row."""
    return tf.pad(x, [[0, 0], [lag, 0], [0, 0]])[:, : size(x, 1)]


def overwrite(x: tf.Tensor, head: tf.Tensor) -> tf.Tensor:
    """Replace the first rows of x by `head`. A concatenation of short and long can take XLA ten times as long."""
    rows = tf.range(size(head, 1))[:, None]
    swapped = tf.tensor_scatter_nd_update(tf.transpose(x, [1, 0, 2]), rows, tf.transpose(head, [1, 0, 2]))
    return tf.transpose(swapped, [1, 0, 2])


def take(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Return x[b, rows[b, n, c], c]."""
    taken = tf.gather(tf.transpose(x, [0, 2, 1]), tf.transpose(rows, [0, 2, 1]), batch_dims=2)
    return tf.transpose(taken, [0, 2, 1])


def take_channels(x: tf.Tensor, indices: np.ndarray) -> tf.Tensor:
    """Return x[..., indices], by a slice if the indices are consecutive."""
    first = int(indices[0]) if len(indices) else 0
    if not np.array_equal(indices, np.arange(first, first + len(indices))):
        return tf.gather(x, indices.astype(np.int32), axis=len(x.shape) - 1)
    return x if len(indices) == x.shape[-1] else x[..., first : first + len(indices)]


def row_numbers(x: tf.Tensor) -> tf.Tensor:
    """Return 0, 1, 2 and so on for the rows of x: [1, N, 1]."""
    return tf.cast(tf.range(size(x, 1)), x.dtype)[None, :, None]


def interleave(parts: list[tf.Tensor], groups: int) -> tf.Tensor:
    """Join results that each cover `groups` input channels, in order of input channel and then of result."""
    if len(parts) == 1 or groups == 1:
        return tf.concat(parts, axis=2)
    rows = [size(parts[0], 0), size(parts[0], 1)]
    grouped = [tf.reshape(part, [*rows, groups, part.shape[2] // groups]) for part in parts]
    return tf.reshape(tf.concat(grouped, axis=3), [*rows, sum(part.shape[2] for part in parts)])


def origin(x: tf.Tensor) -> tf.Tensor:
    """Follow a traced tensor back through any slices and reshapes, to where its values were computed or fed in."""
    while tf.is_symbolic_tensor(x) and x.op.type in _REARRANGING:
        x = x.op.inputs[0]
    return x
