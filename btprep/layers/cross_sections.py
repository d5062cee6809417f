"""Layers that compare each asset with the others at the same time. Their batch axis is the assets."""

from typing import Any

import tensorflow as tf

from btprep.layers import arguments
from btprep.layers.base import CausalLayer, State, Step, register
from btprep.layers.maths import logic
from btprep.layers.maths.guards import constant
from btprep.layers.maths.sections import Sections, numbered
from btprep.layers.maths.shapes import size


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
        y = self._compute(Sections(values, by_section(members), numbered(*labels) if labels else None))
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
