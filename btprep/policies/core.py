"""The core: a stack of Keras cells whose state restarts with each episode."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from btprep.graphs import Nest, map_rows, scan
from btprep.policies.fused_cells import State, fused_form_of
from btprep.policies.parts import explained


class Core(keras.layers.Layer):
    """The states of all its cells travel side by side in one tensor, the memory, [B, S]."""

    def __init__(self, cells: Sequence[keras.Layer], *, static: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells, self.static = list(cells), static

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.state_sizes, self.widths = [], [input_shape[-1]]
        for cell in self.cells:
            with explained(
                cell, "must be a Keras RNN cell with flat states, such as keras.layers.GRUCell, but it fails"
            ):
                sizes = [int(size) for size in tf.nest.flatten(cell.state_size)]
                if not cell.built:  # as Keras's own RNN does, with the input's shape alone
                    cell.build((None, self.widths[-1]))
                state = tuple(tf.zeros([1, size]) for size in sizes)
                self.widths.append(_step(cell, state, (tf.zeros([1, self.widths[-1]]), 1.0))[1].shape[-1])
            self.state_sizes.append(sizes)
        self.memory_size = sum(map(sum, self.state_sizes))

    def unroll(self, xs: tf.Tensor, memory: tf.Tensor, keep: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The outputs for `xs` [T, B, D], and the next memory. `keep` [T, B, 1] is 0 where the state restarts."""
        parts = iter(tf.split(memory, tf.nest.flatten(self.state_sizes), axis=-1) if self.memory_size else ())
        states: State = ()
        for cell, sizes in zip(self.cells, self.state_sizes, strict=True):
            state, xs = self._unroll_cell(cell, xs, tuple(next(parts) for _ in sizes), keep)
            states += state
        return xs, tf.concat(states, axis=-1) if states else memory

    def _unroll_cell(self, cell: keras.Layer, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
        if not state:  # no step depends on another, so all run at once
            return (), map_rows(lambda x: _step(cell, (), (x, 1.0))[1], xs)
        if (fused := fused_form_of(cell)) and not self.static and xs.shape[0] != 1:
            return fused(cell, xs, state, keep)
        return scan(lambda state, row: _step(cell, state, row), state, (xs, keep), static=self.static)


def _step(cell: keras.Layer, state: State, row: Nest) -> tuple[State, tf.Tensor]:
    x, keep = row
    output, after = cell(x, [part * keep for part in state], training=False)
    return tuple(tf.nest.flatten(after)), output
