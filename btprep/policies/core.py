"""The recurrent core: a stack of Keras cells whose state restarts with each episode."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from btprep.graphs import Nest, scan
from btprep.policies.fused_cells import State, unroll_gru, unroll_lstm

FUSED = {keras.layers.LSTMCell: unroll_lstm, keras.layers.GRUCell: unroll_gru}


class RecurrentCore(keras.layers.Layer):
    """The states of all its cells travel side by side in one tensor, the memory, [B, S]."""

    def __init__(self, cells: Sequence[keras.Layer], *, static: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells, self.static = list(cells), static
        self._state_sizes = [tf.nest.flatten(cell.state_size) for cell in cells]
        self.memory_size = sum(map(sum, self._state_sizes))
        self.output_size = cells[-1].output_size

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        width = input_shape[-1]
        for cell in self.cells:
            cell.build((None, width))
            width = cell.output_size

    def step(self, x: tf.Tensor, memory: tf.Tensor, start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The output and the next memory, for `x` [B, D]. Where `start` [B] is true, the memory is not used."""
        states: State = ()
        for cell, state in zip(self.cells, self._split(memory), strict=True):
            state, x = _step(cell, state, (x, _keep(start)))
            states += state
        return x, tf.concat(states, axis=-1)

    def unroll(self, xs: tf.Tensor, memory: tf.Tensor, starts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """`step` for each row of `xs` [T, B, D] and `starts` [T, B], one whole cell at a time."""
        states: State = ()
        for cell, state in zip(self.cells, self._split(memory), strict=True):
            state, xs = self._unroll_cell(cell, xs, state, _keep(starts))
            states += state
        return xs, tf.concat(states, axis=-1)

    def _unroll_cell(self, cell: keras.Layer, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
        if type(cell) in FUSED and not self.static:
            return FUSED[type(cell)](cell, xs, state, keep)
        return scan(lambda state, row: _step(cell, state, row), state, (xs, keep), static=self.static)

    def _split(self, memory: tf.Tensor) -> list[State]:
        parts = iter(tf.split(memory, tf.nest.flatten(self._state_sizes), axis=-1))
        return [tuple(next(parts) for _ in sizes) for sizes in self._state_sizes]


def _keep(start: tf.Tensor) -> tf.Tensor:
    return 1 - tf.cast(start, tf.float32)[..., None]


def _step(cell: keras.Layer, state: State, row: Nest) -> tuple[State, tf.Tensor]:
    x, keep = row
    output, after = cell(x, [part * keep for part in state], training=False)
    return tuple(tf.nest.flatten(after)), output
