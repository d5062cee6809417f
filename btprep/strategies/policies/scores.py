"""The two parts of a deep policy's score under `Direct`: a linear path, and the network's smoothed output beside it.

    score = the linear path + sum over k of ema(the core's output @ kernel[k] - centre[k], SPANS[k])

A regression fits the linear path, so the network has only to learn what that leaves out. A network's output is mostly
noise from bar to bar, and the averages let it say once that a shape has appeared, for all the bars it affects.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.graphs import dense, fold, map_rows, unfold
from btprep.encoders.series import LastBar
from btprep.strategies.policies.fused_cells import linear_recurrence
from btprep.strategies.policies.streams import Stream, StreamPlan
from btprep.strategies.policies.terms import SparseCell, Terms

LINEAR_PATH = "linear path"  # no stream of the user's can have such a name
SPANS = np.array([1, 3, 8, 24], np.float32)  # in decisions


class LinearPath(Stream):
    """A stream whose encoding is a `SparsePolicy`'s score. It goes round the core."""

    def __init__(self, features: Sequence[str]) -> None:
        super().__init__(features, LastBar(), name="linear_path")

    def build_for(self, columns: Sequence[str], plan: StreamPlan | None, may_skip: bool = False) -> None:
        super().build_for(columns, StreamPlan(along_series=True))
        self.cell, self.encoder_width = SparseCell(Terms(self.features.channel_names)), 1
        self.cell.build((None, self.channels))

    def encode_channels(self, x: tf.Tensor) -> tf.Tensor:
        return map_rows(lambda rows: self.cell(rows, ())[0], x)


class SmoothedScore(keras.layers.Layer):
    """Projects the core's outputs onto one number for each of `SPANS`, and adds up their moving averages.

    In training each number is centred, as in batch normalisation, and `centre` takes its mean. The averages amplify a
    constant, which would otherwise swamp every gradient.
    """

    recurrent_size = len(SPANS)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        small = keras.initializers.VarianceScaling(1e-2)
        self.kernel = self.add_weight((x_shape[-1], len(SPANS)), small, name="kernel")
        self.centre = self.add_weight((len(SPANS),), "zeros", name="centre")

    def call(
        self, x: tf.Tensor, shown: tf.Tensor, state: tf.Tensor, keep: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the score [T, B, A, 1] for `x` [T, B, A, D], and the next state [B * A, K].

        `shown` [T, B, A, 1] is 0 where an asset has no bar, and `keep` [T, B * A, 1] is 0 where the state restarts.
        """
        outputs = dense(x, self.kernel)
        centred = shown * (outputs - (self._mean_of_others(outputs, shown) if training else self.centre))
        weight = 2 / (SPANS + 1)
        gain = np.sqrt(weight * (2 - weight))  # so that white noise keeps its spread
        averages = linear_recurrence((1 - weight) * keep, gain * fold(centred, axis=1), state)
        return unfold(tf.reduce_sum(averages, axis=-1, keepdims=True), x.shape[2], axis=1), averages[-1]

    def _mean_of_others(self, outputs: tf.Tensor, shown: tf.Tensor) -> tf.Tensor:
        """Return the mean of the other sequences, [1, B, 1, K]. A sequence's own mean would reveal its later bars."""
        sums, counts = (tf.reduce_sum(x, axis=[0, 2], keepdims=True) for x in (shown * outputs, shown))
        total, count = (tf.reduce_sum(x, axis=1, keepdims=True) for x in (sums, counts))
        self.centre.assign(tf.reshape(total / tf.maximum(count, 1), [-1]))
        if outputs.shape[1] > 1:
            total, count = total - sums, count - counts
        return total / tf.maximum(count, 1)
