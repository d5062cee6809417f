"""Layers that compare each asset with the others at the same time. Their batch axis is the assets."""

from typing import Any, NamedTuple

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import CausalLayer, State, Step, register
from btprep.layers.maths import logic
from btprep.layers.maths.guards import constant, divide, root
from btprep.layers.maths.shapes import size


class Sections(NamedTuple):
    """Statistics across assets. Each row of a matrix `[R, A]` is one cross-section: one channel at one time.

    An asset is measured against the members of its group, whether or not it is a member itself. The cost is A log A.
    """

    x: tf.Tensor  # finite
    members: tf.Tensor  # bool: whether a value counts towards its group's statistics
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


def _numbered(labels: tf.Tensor) -> tf.Tensor:
    """Convert finite labels `[R, A]` to integers from 0 up to A, which are equal within a row where the labels are."""
    labels = tf.stop_gradient(labels)
    return tf.searchsorted(tf.sort(labels), labels)


class CrossSectional(CausalLayer):
    """The base of layers across assets, `[A, N, C] -> [A, N, C]`. A blank is left out, and its own result is blank.

    With `grouped`, the second half of the channels holds numbers that name groups, such as sectors, and an asset is
    compared only with those that have the same number at that bar.
    """

    _operands, _optional = ("x", "group"), "grouped"

    def __init__(self, grouped: bool = False, **kwargs: Any) -> None:
        """Set whether assets are compared within groups.

        Args:
            grouped: the second half of the input's channels holds numbers that name each asset's group.
        """
        super().__init__(**kwargs)
        if not isinstance(grouped, bool):
            raise arguments.refusal(self, "grouped", grouped, "True or False")
        self.grouped, self.arity = grouped, 1 + grouped

    def _compute(self, sections: Sections) -> tf.Tensor:
        raise NotImplementedError

    def step(self, x: tf.Tensor, state: State) -> Step:
        x = tf.cast(x, self.compute_dtype)
        return self.across(x, tf.ones_like(x[None, :, :, :1], tf.bool)), state

    def across(self, x: tf.Tensor, counted: tf.Tensor) -> tf.Tensor:
        """Apply the layer to x, `[G * A, N, C]`: G sets of A assets. `counted`, `[G, A, N, C or 1]`, marks members."""
        operands = tf.split(x, self.arity, axis=2)
        sets, assets, rows, width = size(counted, 0), size(counted, 1), size(x, 1), operands[0].shape[2]

        def by_section(each: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tf.transpose(tf.reshape(each, [sets, assets, rows, width]), [0, 2, 3, 1]), [-1, assets])

        finite = tf.reduce_all([tf.math.is_finite(each) for each in operands], axis=0)
        members = finite & tf.reshape(counted, [sets * assets, rows, counted.shape[3]])
        values, *labels = (by_section(tf.where(finite, each, constant(0, x))) for each in operands)
        y = self._compute(Sections(values, by_section(members), _numbered(*labels) if labels else None))
        y = tf.transpose(tf.reshape(y, [sets, rows, width, assets]), [0, 3, 1, 2])
        return logic.keep_blanks(tf.reshape(y, [sets * assets, rows, width]), *operands)


@register("cs_mean")
class CrossSectionalMean(CrossSectional):
    """The mean over the assets at each bar.

    In an expression it is `cs_mean(x)`, or `cs_mean(x, group)` within groups.
    """

    def _compute(self, sections: Sections) -> tf.Tensor:
        return sections.mean()


@register("cs_demean")
class CrossSectionalDemean(CrossSectional):
    """The deviation from the mean over the assets: x - mean.

    In an expression it is `cs_demean(x)`, or `cs_demean(x, group)` within groups.
    """

    def _compute(self, sections: Sections) -> tf.Tensor:
        return sections.demeaned()


@register("cs_zscore")
class CrossSectionalZScore(CrossSectional):
    """The z-score over the assets: (x - mean) / std, or 0 where they are all equal.

    In an expression it is `cs_zscore(x)`, or `cs_zscore(x, group)` within groups.
    """

    def _compute(self, sections: Sections) -> tf.Tensor:
        return sections.zscore()


@register("cs_rank")
class CrossSectionalRank(CrossSectional):
    """The fraction of the other assets that lie below x, from 0 to 1. A tie counts as half, and a lone asset has 0.5.

    In an expression it is `cs_rank(x)`, or `cs_rank(x, group)` within groups.
    """

    def _compute(self, sections: Sections) -> tf.Tensor:
        return sections.rank()


@register("cs_top")
class CrossSectionalTop(CrossSectional):
    """1 for the k assets with the highest x, and 0 for the rest. A tie goes to the asset that comes first.

    In an expression it is `cs_top(x, k)`, or `cs_top(x, k, group)` for the k highest of each group.

    Args:
        k: how many assets to pick.
        grouped: the second half of the input's channels holds numbers that name each asset's group.
    """

    def __init__(self, k: int, grouped: bool = False, **kwargs: Any) -> None:
        super().__init__(grouped, **kwargs)
        self.k = arguments.whole(self, "k", k)

    def _compute(self, sections: Sections) -> tf.Tensor:
        return sections.top(self.k)
