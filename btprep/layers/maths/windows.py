"""Statistics of every whole window of `period` rows, [B, period - 1 + N, C] -> [B, N, C].

The series is cut into blocks of one period. A window is then the end of one block and the start of the next, so two
running sums give every window at a cost that does not depend on the period. Neither sum holds anything from outside
its window: an outlier or a NaN is gone without trace once it has left.

A live step has only one window, which is reduced plainly: the running sums would take long to compile, for nothing.
There `period` may be an array, with one for each channel, as `banks.Maskable` describes.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from btprep.layers.maths.guards import constant, divide, root
from btprep.layers.maths.shapes import Size, newest, size, take_channels

HALVINGS = 2


class BlockPairs(NamedTuple):
    """A series cut into blocks of one period, each paired with the block before it.

    The window that ends at `newer[:, k, j]` holds `older[:, k, j + 1:]` and `newer[:, k, :j + 1]`.
    """

    older: tf.Tensor  # [B, K, period, C]
    newer: tf.Tensor
    rows: Size
    period: int

    @classmethod
    def of(cls, x: tf.Tensor, period: int) -> "BlockPairs":
        """Cut x into blocks. If x is a single window, `older` and `newer` keep only the rows that it holds."""
        if x.shape[1] == np.max(period):
            return cls(x[:, None, :-1], x[:, None, -1:], 1, period)
        rows = size(x, 1) - period + 1
        count = (rows + period - 1) // period
        padded = tf.pad(x, [[0, 0], [1, count * period - rows], [0, 0]])
        blocks = tf.reshape(padded, [size(x, 0), count + 1, period, x.shape[2]])
        return cls(blocks[:, :-1], blocks[:, 1:], rows, period)

    @property
    def anchor(self) -> tf.Tensor:
        """The one row that is in every window of a block."""
        return self.newer[:, :, :1]

    def centred(self) -> "BlockPairs":
        """Subtract the anchor, since sums of raw prices cancel. A flat window becomes exact zeros."""
        anchor = self.anchor
        return self._replace(older=self.older - anchor, newer=self.newer - anchor)

    def times(self, other: "BlockPairs") -> "BlockPairs":
        return self._replace(older=self.older * other.older, newer=self.newer * other.newer)

    def sums(self) -> tf.Tensor:
        if self.older.shape[2] < np.max(self.period):
            return tf.reduce_sum(self.older, axis=2, keepdims=True) + self.newer
        return _sums(self.older, self.newer)

    def means(self) -> tf.Tensor:
        return self.sums() / self.period

    def series(self, values: tf.Tensor) -> tf.Tensor:
        """Flatten values by block back into a series: [B, K, period, C] -> [B, N, C]."""
        shape = [size(values, 0), size(values, 1) * values.shape[2], values.shape[3]]
        return tf.reshape(values, shape)[:, : self.rows]


def _sums(older: tf.Tensor, newer: tf.Tensor, halvings: int = 0) -> tf.Tensor:
    """Return sum(older[j + 1:]) + sum(newer[:j + 1]) along axis 2. After a halving, newer[j] is left out.

    XLA's running sum takes 16 additions a row, so it is left with the sums of pairs of pairs.
    """
    batch, count, rows, channels = (size(newer, axis) for axis in range(4))
    if halvings == HALVINGS or rows < 6:
        return tf.cumsum(older, axis=2, exclusive=True, reverse=True) + tf.cumsum(newer, axis=2, exclusive=halvings > 0)

    def pairs(x: tf.Tensor) -> list[tf.Tensor]:
        even = tf.pad(x, [[0, 0], [0, 0], [0, 1], [0, 0]]) if rows % 2 else x
        return tf.unstack(tf.reshape(even, [batch, count, (rows + 1) // 2, 2, channels]), axis=3)

    (old_0, old_1), (new_0, new_1) = pairs(older), pairs(newer)
    others = _sums(old_0 + old_1, new_0 + new_1, halvings + 1)
    own = [old_1, new_0] if halvings else [old_1 + new_0, new_0 + new_1]
    sums = tf.reshape(tf.stack([others + each for each in own], axis=3), [batch, count, rows + rows % 2, channels])
    return sums[:, :, :rows] if rows % 2 else sums


def mean(x: tf.Tensor, period: int) -> tf.Tensor:
    blocks = BlockPairs.of(x, period)
    return blocks.series(blocks.anchor + blocks.centred().means())


def total(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return the sum of each window. Nothing is divided, so a count is exact."""
    blocks = BlockPairs.of(x, period)
    return blocks.series(period * blocks.anchor + blocks.centred().sums())


def weighted_mean(x: tf.Tensor, weights: tf.Tensor, period: int) -> tf.Tensor:
    """Return the weighted mean of each window, or the plain mean where all its weights are 0."""
    blocks, w = BlockPairs.of(x, period), BlockPairs.of(weights, period)
    centred = blocks.centred()
    return blocks.series(blocks.anchor + divide(centred.times(w).means(), w.means(), centred.means()))


def variance(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return the mean square distance from each window's mean, with `period` as the divisor."""
    blocks = BlockPairs.of(x, period).centred()
    return blocks.series(blocks.times(blocks).means() - tf.square(blocks.means()))


def covariance(x: tf.Tensor, y: tf.Tensor, period: int) -> tf.Tensor:
    a, b = BlockPairs.of(x, period).centred(), BlockPairs.of(y, period).centred()
    return a.series(a.times(b).means() - a.means() * b.means())


def trend(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return the covariance of x with the row's number, in each window."""
    blocks = BlockPairs.of(x, period).centred()
    before, offsets = (
        constant(np.arange(start, start + each.shape[2], dtype=float)[:, None], x)
        for start, each in [(-blocks.older.shape[2], blocks.older), (0, blocks.newer)]
    )
    rows = blocks._replace(older=before, newer=offsets)
    return blocks.series(blocks.times(rows).means() - (offsets - (period - 1) / 2) * blocks.means())


def zscore(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return (x - mean) / std, or 0 in a flat window."""
    blocks = BlockPairs.of(x, period).centred()
    means = blocks.means()
    spread = root(blocks.times(blocks).means() - tf.square(means))
    return blocks.series(divide(blocks.newer - means, spread))


def maximum(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return each window's maximum in log(period) doublings, since TensorFlow has no running maximum."""
    if x.shape[1] == np.max(period):
        return tf.reduce_max(x, axis=1, keepdims=True)
    covered = 1
    while covered < period:
        lag = min(covered, period - covered)
        x, covered = tf.maximum(*ends(x, lag)), covered + lag
    return x


def minimum(x: tf.Tensor, period: int) -> tf.Tensor:
    return -maximum(-x, period)


def rank(x: tf.Tensor, period: int) -> tf.Tensor:
    """Return the fraction of a window's other rows below its last, with ties as halves. Cost grows with the period."""
    fixed = tf.stop_gradient(x)
    rows = size(x, 1) - int(np.max(period)) + 1
    now = newest(fixed, rows)

    def compare(first: tf.Tensor, lead: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        then = tf.slice(fixed, [0, first, 0], [size(now, axis) for axis in range(3)])
        return first + 1, lead + tf.sign(now - tf.ensure_shape(then, now.shape))

    if x.shape[1] == np.max(period):
        lead = tf.reduce_sum(tf.sign(now - fixed), axis=1, keepdims=True)
    else:
        _, lead = tf.while_loop(lambda first, _: first < period - 1, compare, (0, now * 0), parallel_iterations=1)
    # A rank's gradient is 0, which an optimiser takes better than none at all.
    return 0.5 + tf.stop_gradient(lead) / (2 * (period - 1)) + 0 * newest(x, rows)


def convolve(x: tf.Tensor, weights: np.ndarray) -> tf.Tensor:
    """Return sum(weights[lag] * x[n - lag]), over a window as long as `weights`. The cost grows with that length."""
    series = tf.reshape(tf.transpose(x, [0, 2, 1]), [-1, size(x, 1), 1])
    sums = tf.nn.conv1d(series, constant(weights[::-1, None, None], x), stride=1, padding="VALID")
    return tf.transpose(tf.reshape(sums, [size(x, 0), x.shape[2], size(sums, 1)]), [0, 2, 1])


def ends(x: tf.Tensor, lag: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Return x[n - lag] and x[n]: [B, lag + N, C] -> [B, N, C] each."""
    if isinstance(lag, np.ndarray):
        _, rows, channels = x.shape
        indices = (rows - 1 - lag.astype(int)) * channels + np.arange(channels)
        return take_channels(tf.reshape(x, [-1, 1, rows * channels]), indices), x[:, -1:]
    rows = size(x, 1) - lag
    return x[:, :rows], newest(x, rows)


def returns(x: tf.Tensor, lag: int) -> tf.Tensor:
    """Return (x[n] - x[n - lag]) / |x[n - lag]|, so that a rise is positive at a negative price too."""
    then, now = ends(x, lag)
    return divide(now - then, tf.abs(then))
