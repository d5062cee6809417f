"""The recurrent part of a policy: its cells, the stack of them, and that stack joined to its streams."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from btprep._runtime.graphs import Nest, fold, map_rows, scan, sizes_of, unfold
from btprep.strategies.parts import explained
from btprep.strategies.policies.across_assets import CategoryStream, build_across, call_across
from btprep.strategies.policies.fused_cells import State, fused_form_of
from btprep.strategies.policies.scores import LinearPath, SmoothedScore
from btprep.strategies.policies.streams import AccountStream, Stream


class DenseCell(keras.layers.Dense):
    """A layer of a feed-forward core: a cell that remembers nothing."""

    state_size = ()

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        return super().call(x), ()


class LayerNormLSTMCell(keras.layers.Layer):
    """An LSTM that normalises each gate's input, and its state on the way out (Ba, Kiros and Hinton, 2016)."""

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.state_size = units, (units, units)

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.kernel = self.add_weight((x_shape[-1] + self.units, 4 * self.units), "glorot_uniform", name="kernel")
        self.gain = self.add_weight((5, self.units), "ones", name="gain")
        self.shift = self.add_weight((5, self.units), "zeros", name="shift")

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        h, c = states
        gates = tf.split(tf.concat([x, h], axis=-1) @ self.kernel, 4, axis=-1)
        input_gate, forget_gate, candidate, output_gate = (self._normalise(gates[n], n) for n in range(4))
        c = tf.sigmoid(forget_gate + 1) * c + tf.sigmoid(input_gate) * tf.tanh(candidate)
        h = tf.sigmoid(output_gate) * tf.tanh(self._normalise(c, 4))
        return h, (h, c)

    def _normalise(self, x: tf.Tensor, index: int) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, axes=[-1], keepdims=True)
        return (x - mean) * tf.math.rsqrt(variance + 1e-5) * self.gain[index] + self.shift[index]


class Core(keras.layers.Layer):
    """A stack of Keras cells. Their states lie side by side in one tensor, [B, S], and restart with each episode."""

    def __init__(self, cells: Sequence[keras.Layer], *, static: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cells, self.static = list(cells), static

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.state_sizes, self.widths = [], [input_shape[-1]]
        for cell in self.cells:
            with explained(cell, "must be a Keras RNN cell with flat states, such as keras.layers.GRUCell, but fails"):
                sizes = [int(size) for size in tf.nest.flatten(cell.state_size)]
                if not cell.built:  # as Keras's own RNN does, with the input's shape alone
                    cell.build((None, self.widths[-1]))
                state = tuple(tf.zeros([1, size]) for size in sizes)
                self.widths.append(_step(cell, state, (tf.zeros([1, self.widths[-1]]), 1.0))[1].shape[-1])
            self.state_sizes.append(sizes)
        self.recurrent_size = sum(map(sum, self.state_sizes))

    def call(
        self, xs: tf.Tensor, recurrent_state: tf.Tensor, keep: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the outputs for `xs` [T, B, D], and the next state. `keep` [T, B, 1] is 0 where the state restarts."""
        widths = tf.nest.flatten(self.state_sizes)
        parts = iter(tf.split(recurrent_state, widths, axis=-1) if self.recurrent_size else ())
        states: State = ()
        for cell, sizes in zip(self.cells, self.state_sizes, strict=True):
            state, xs = self._unroll_cell(cell, xs, tuple(next(parts) for _ in sizes), keep, training)
            states += state
        return xs, tf.concat(states, axis=-1) if states else recurrent_state

    def _unroll_cell(
        self, cell: keras.Layer, xs: tf.Tensor, state: State, keep: tf.Tensor, training: bool
    ) -> tuple[State, tf.Tensor]:
        if not state:  # no step depends on another, so all run at once
            return (), map_rows(lambda x: _step(cell, (), (x, 1.0))[1], xs)
        drops = training and any(vars(cell).get(rate) for rate in ("dropout", "recurrent_dropout"))
        if (fused := fused_form_of(cell)) and not (self.static or drops) and xs.shape[0] != 1:
            return fused(cell, xs, state, keep)
        with _own_dropout_masks(cell):
            return scan(lambda state, row: _step(cell, state, row), state, (xs, keep), static=self.static)


@contextmanager
def _own_dropout_masks(cell: keras.Layer) -> Iterator[None]:
    """Clear the masks that a Keras cell keeps for all the steps of a sequence, as Keras's RNN layer does after one."""
    try:
        yield
    finally:
        for reset in ("reset_dropout_mask", "reset_recurrent_dropout_mask"):
            getattr(cell, reset, lambda: None)()


def _step(cell: keras.Layer, state: State, row: Nest) -> tuple[State, tf.Tensor]:
    """Run a cell for one step. `row` is its input, and `keep`, which is 0 where the state restarts."""
    x, keep = row
    output, after = cell(x, [part * keep for part in state])
    return tuple(tf.nest.flatten(after)), output


class Trunk(keras.layers.Layer):
    """All that lies between the features and the head: streams, a core, and perhaps a layer across assets and a score.

    A policy has one, or one each for its actor and its critic. Arrays are time-first here, with assets folded into B.
    """

    def __init__(self, streams: Mapping[str, Stream | AccountStream], core: Core, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.streams, self.core, self.width = dict(streams), core, core.widths[-1]
        self.cross_asset: keras.Layer | None = None
        self.score: SmoothedScore | None = None
        self.built = True

    def add_cross_asset(self, layer: keras.Layer, assets: int, *, check: bool) -> None:
        """Put a layer after the core. It sees each asset's embeddings too, so that it can tell them apart."""
        width = self.width + sum(self.streams[name].width for name in self._names_of(CategoryStream))
        self.cross_asset_width = self.width = build_across(layer, assets, width, check=check)
        self.cross_asset = layer

    def add_score(self) -> None:
        """End with one number for each asset: the network's smoothed output, plus any linear path."""
        self.score = SmoothedScore(name="score")
        self.score.build((None, self.width))
        self.width = 1

    @property
    def recurrent_size(self) -> int:
        return sum(self._recurrent_sizes)

    def unroll(
        self,
        encodings: Mapping[str, tf.Tensor],
        account: tf.Tensor,
        join: Callable[[tf.Tensor], tf.Tensor],
        recurrent_state: tf.Tensor,
        keep: tf.Tensor,
        shown: tf.Tensor,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the head's input [T, B, A, D] and the next state.

        `join` adds the account to the streams' encodings. `shown` [T, B, A, 1] is 0 where an asset has no choice.
        """
        recurrent_states, core_state, score_state = self.split(recurrent_state)
        encodings, assets = dict(encodings), shown.shape[2]
        for name in recurrent_states:
            encodings[name], recurrent_states[name] = self.streams[name].unroll(account, recurrent_states[name], keep)
        linear = [unfold(encodings.pop(name), assets, axis=1) for name in self._names_of(LinearPath)]
        xs = join(tf.concat([encodings[name] for name in self.streams if name in encodings], axis=-1))
        outputs, core_state = self.core(xs, core_state, keep)
        if self.cross_asset is not None:
            outputs = tf.concat([outputs, *(encodings[name] for name in self._names_of(CategoryStream))], axis=-1)
            by_time = call_across(self.cross_asset, fold(unfold(outputs, assets, axis=1)), fold(shown[..., 0]) > 0)
            outputs = fold(unfold(by_time, sizes_of(shown)[1]), axis=1)
        outputs = unfold(outputs, assets, axis=1)
        if self.score is not None:
            outputs, score_state = self.score(outputs, shown, score_state, keep)
        return sum(linear, outputs), tf.concat([*recurrent_states.values(), core_state, score_state], axis=-1)

    def split(self, recurrent_state: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor, tf.Tensor]:
        """Return the recurrent state of each account stream, the core's and the score's."""
        *of_streams, of_core, of_score = tf.split(recurrent_state, self._recurrent_sizes, axis=-1)
        return dict(zip(self._names_of(AccountStream), of_streams, strict=True)), of_core, of_score

    def _names_of(self, kind: type) -> list[str]:
        return [name for name, stream in self.streams.items() if isinstance(stream, kind)]

    @property
    def _recurrent_sizes(self) -> list[int]:
        of_streams = [self.streams[name].recurrent_size for name in self._names_of(AccountStream)]
        return [*of_streams, self.core.recurrent_size, self.score.recurrent_size if self.score else 0]
