"""Statistics of every whole window of `period` rows, [B, period - 1 + N, C] -> [B, N, C].

The series is cut into blocks of one period. A window is then the end of one block and the start of the next, so two
running sums give every window at a cost that does not depend on the period. Neither sum holds anything from outside
its window: an outlier or a NaN is gone without trace once it has left.
"""

from typing import NamedTuple

import tensorflow as tf

from btprep.layers.maths.guards import divide, root
from btprep.layers.maths.shapes import Size, newest, size


class Blocks(NamedTuple):
    """The window that ends at `newer[:, k, j]` holds `older[:, k, j + 1:]` and `newer[:, k, :j + 1]`."""

    older: tf.Tensor  # [B, K, period, C]
    newer: tf.Tensor
    rows: Size

    @classmethod
    def of(cls, x: tf.Tensor, period: int) -> "Blocks":
        rows = size(x, 1) - period + 1
        count = (rows + period - 1) // period
        padded = tf.pad(x, [[0, 0], [1, count * period - rows], [0, 0]])
        blocks = tf.reshape(padded, [size(x, 0), count + 1, period, x.shape[2]])
        return cls(blocks[:, :-1], blocks[:, 1:], rows)

    @property
    def anchor(self) -> tf.Tensor:
        """The one row that all the windows of a block share."""
        return self.newer[:, :, :1]

    def centred(self) -> "Blocks":
        """Measured from the anchor, since sums of raw prices cancel. A flat window becomes exact zeros."""
        return Blocks(self.older - self.anchor, self.newer - self.anchor, self.rows)

    def times(self, other: "Blocks") -> "Blocks":
        return Blocks(self.older * other.older, self.newer * other.newer, self.rows)

    def means(self) -> tf.Tensor:
        sums = tf.cumsum(self.older, axis=2, exclusive=True, reverse=True) + tf.cumsum(self.newer, axis=2)
        return sums / self.newer.shape[2]

    def series(self, values: tf.Tensor) -> tf.Tensor:
        """[B, K, period, C] -> [B, N, C]."""
        shape = [size(values, 0), size(values, 1) * values.shape[2], values.shape[3]]
        return tf.reshape(values, shape)[:, : self.rows]


def mean(x: tf.Tensor, period: int) -> tf.Tensor:
    blocks = Blocks.of(x, period)
    return blocks.series(blocks.anchor + blocks.centred().means())


def variance(x: tf.Tensor, period: int) -> tf.Tensor:
    """The mean square distance from the window's mean, with `period` as the divisor."""
    blocks = Blocks.of(x, period).centred()
    return blocks.series(blocks.times(blocks).means() - tf.square(blocks.means()))


def zscore(x: tf.Tensor, period: int) -> tf.Tensor:
    """(x - mean) / std, or 0 in a flat window."""
    blocks = Blocks.of(x, period).centred()
    means = blocks.means()
    spread = root(blocks.times(blocks).means() - tf.square(means))
    return blocks.series(divide(blocks.newer - means, spread))


def ends(x: tf.Tensor, lag: int) -> tuple[tf.Tensor, tf.Tensor]:
    """x[n - lag] and x[n], [B, lag + N, C] -> [B, N, C] each."""
    rows = size(x, 1) - lag
    return x[:, :rows], newest(x, rows)
