"""Statistics across assets. Each row of a matrix `[R, A]` is one cross-section: one channel of A assets at one time.

An asset is measured against the members of its group, whether or not it is a member itself. The cost is A log A.
"""

from typing import NamedTuple

import tensorflow as tf

from btprep.layers.maths import logic
from btprep.layers.maths.guards import constant, divide, root
from btprep.layers.maths.shapes import size


class Sections(NamedTuple):
    """Finite values, with the group of each and whether it counts towards that group's statistics."""

    x: tf.Tensor
    members: tf.Tensor  # bool
    groups: tf.Tensor | None  # int32, from 0 up to A

    def mean(self) -> tf.Tensor:
        anchor = self._anchor()
        return anchor + self._average(self.x - anchor)

    def demeaned(self) -> tf.Tensor:
        centred = self.x - self._anchor()
        return centred - self._average(centred)

    def zscore(self) -> tf.Tensor:
        """Return (x - mean) / std, or 0 where the members are all equal."""
        gaps = self.demeaned()
        return divide(gaps, root(self._average(tf.square(gaps))))

    def rank(self) -> tf.Tensor:
        """Return the fraction of the other members that lie below, or 0.5 with none. Ties are as in `logic.side`."""
        x = tf.stop_gradient(self.x)
        slack, ordered = logic.slack(x), tf.sort(tf.where(self.members, x, constant(float("inf"), x)))
        bounds = [tf.searchsorted(ordered, x - slack), tf.searchsorted(ordered, x + slack, side="right")]
        if self.groups is not None:  # count again, in an order that goes by group first
            span = size(x, 1) + 1
            first = self.groups * span
            keys = tf.sort(tf.where(self.members, first + tf.searchsorted(ordered, x), span * span))
            bounds = [tf.searchsorted(keys, first + each) - tf.searchsorted(keys, first) for each in bounds]
        itself = tf.cast(self.members, x.dtype)
        return divide((tf.cast(sum(bounds), x.dtype) - itself) / 2, self._count() - itself, otherwise=0.5)

    def top(self, k: int) -> tf.Tensor:
        """Return 1 for the k highest members of each group. Ties are as in `rank`, and go to the first asset."""
        x = tf.stop_gradient(self.x)
        assets, ordered = size(x, 1), tf.sort(tf.where(self.members, x, constant(-float("inf"), x)))
        above = assets - tf.searchsorted(ordered, x + logic.slack(x), side="right")
        # One key orders the assets by group, then by how many lie above, then by place.
        span = tf.cast(assets, x.dtype)
        first = tf.cast(tf.zeros_like(above) if self.groups is None else self.groups, x.dtype) * span * span
        keys = first + tf.cast(above, x.dtype) * span + tf.cast(tf.range(assets), x.dtype)
        ranked = tf.sort(tf.where(self.members, keys, constant(float("inf"), x)))
        ahead = tf.searchsorted(ranked, keys) - tf.searchsorted(ranked, first)
        return tf.cast(self.members & (ahead < k), x.dtype)

    def _anchor(self) -> tf.Tensor:
        """Return a member's value to subtract, so equal values give exactly 0. In an empty group, return x itself."""
        values = tf.where(self.members, tf.stop_gradient(self.x), constant(-float("inf"), self.x))
        return tf.where(self._count() > 0, self._reduced(values, greatest=True), self.x)

    def _count(self) -> tf.Tensor:
        return self._reduced(tf.cast(self.members, self.x.dtype))

    def _average(self, values: tf.Tensor) -> tf.Tensor:
        return divide(self._reduced(tf.where(self.members, values, constant(0, values))), self._count())

    def _reduced(self, values: tf.Tensor, greatest: bool = False) -> tf.Tensor:
        """Return, for each asset, the sum or the maximum of its group's values."""
        if self.groups is None:
            return (tf.reduce_max if greatest else tf.reduce_sum)(values, axis=1, keepdims=True)
        rows, assets = size(values, 0), size(values, 1)
        segments = self.groups + assets * tf.range(rows)[:, None]
        reduce = tf.math.unsorted_segment_max if greatest else tf.math.unsorted_segment_sum
        return tf.gather(reduce(values, segments, rows * assets), segments)


def numbered(labels: tf.Tensor) -> tf.Tensor:
    """Convert finite labels `[R, A]` to integers from 0 up to A, which are equal within a row where the labels are."""
    labels = tf.stop_gradient(labels)
    return tf.searchsorted(tf.sort(labels), labels)
