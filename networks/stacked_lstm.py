"""Two LSTMs wired as in btgym's stacked policy.

The first sees the encoding and the last return. The second sees the first's output, the encoding, the last action and
the account. In a config: name = "stacked_lstm", under [policy].
"""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import btprep as bp


class TwoLSTMs(keras.layers.Layer):
    """One cell, whose input starts with `encoding_width` channels of encoding and then the last return."""

    def __init__(self, first: int, second: int, encoding_width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.first, self.second = keras.layers.LSTMCell(first), keras.layers.LSTMCell(second)
        self.state_size, self.encoding_width = (first, first, second, second), encoding_width

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.first.build((None, self.encoding_width + 1))
        self.second.build((None, self.first.units + x_shape[-1] - 1))

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor]) -> tuple[tf.Tensor, list[tf.Tensor]]:
        encoding, last_return, rest = tf.split(x, [self.encoding_width, 1, -1], axis=-1)
        below, first_state = self.first(tf.concat([encoding, last_return], axis=-1), states[:2])
        above, second_state = self.second(tf.concat([below, encoding, rest], axis=-1), states[2:])
        return above, [*first_state, *second_state]


@keras.saving.register_keras_serializable(package="networks")
class StackedLSTMPolicy(bp.Policy):
    """A policy with two stacked LSTMs. `units` gives the width of each, or one width for both."""

    def make_cells(self, units: Sequence[int], encoding_width: int) -> list[keras.Layer]:
        if len(units) > 2:
            raise bp.ConfigError(f"units is {list(units)}, but this policy has two LSTMs. Give one width or two.")
        return [TwoLSTMs(units[0], units[-1], encoding_width)]
