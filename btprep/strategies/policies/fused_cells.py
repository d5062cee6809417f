"""A faster way to train Keras's LSTM and GRU cells, over the same weights, and the minimal GRU, which is made for it.

Only what is truly sequential stays in the loops. The inputs are projected before the forward loop, every gate's
derivative is found before the backward loop, and the recurrent kernel's gradient is one matmul after it.

Arrays are time-first. `keep` [T, B, 1] is 0 where the state restarts. A name that starts with `d` is a gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from btprep._runtime.graphs import Nest, dense, kernel_gradient, scan, with_gradient

USUAL_ACTIVATIONS = keras.activations.tanh, keras.activations.sigmoid

State = tuple[tf.Tensor, ...]


class MinGRUCell(keras.layers.Layer):
    """A GRU whose gate and candidate depend on the input alone (Feng and others, 2024), so no matmul is sequential.

    h[t] = (1 - z[t]) * h[t - 1] + z[t] * c[t]. The candidate c goes through tanh, which bounds the state.
    """

    def __init__(self, units: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.state_size = units, units

    def build(self, x_shape: tuple[Any, ...]) -> None:
        self.kernel = self.add_weight((x_shape[-1], 2 * self.units), "glorot_uniform", name="kernel")
        self.bias = self.add_weight((2 * self.units,), "zeros", name="bias")

    def call(self, x: tf.Tensor, states: Sequence[tf.Tensor], training: bool = False) -> tuple[tf.Tensor, tuple]:
        update, candidate = _min_gru_gates(x @ self.kernel + self.bias)
        h = (1 - update) * states[0] + update * candidate
        return h, (h,)


def fused_form_of(cell: keras.Layer) -> Callable[..., tuple[State, tf.Tensor]] | None:
    """Return the faster unroll for a stock cell with its usual activations and biases, or None for any other cell."""
    if type(cell) is MinGRUCell:
        return unroll_min_gru
    fused = {keras.layers.LSTMCell: unroll_lstm, keras.layers.GRUCell: unroll_gru}.get(type(cell))
    if fused is None or not (cell.use_bias and getattr(cell, "reset_after", True)):
        return None
    return fused if (cell.activation, cell.recurrent_activation) == USUAL_ACTIVATIONS else None


def unroll_lstm(cell: keras.layers.LSTMCell, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
    """Return the last state and the outputs, for `xs` [T, B, D]."""
    zs = dense(xs, cell.kernel) + cell.bias
    hs, last_c = _lstm(zs, cell.recurrent_kernel, keep, *state)
    return (hs[-1], last_c), hs


def unroll_gru(cell: keras.layers.GRUCell, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
    input_bias, recurrent_bias = tf.unstack(cell.bias)
    zs = dense(xs, cell.kernel) + input_bias
    hs = _gru(zs, cell.recurrent_kernel, recurrent_bias, keep, *state)
    return (hs[-1],), hs


def unroll_min_gru(cell: MinGRUCell, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
    update, candidate = _min_gru_gates(dense(xs, cell.kernel) + cell.bias)
    hs = linear_recurrence((1 - update) * keep, update * candidate, *state)
    return (hs[-1],), hs


def _min_gru_gates(z: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    update, candidate = tf.split(z, 2, axis=-1)
    return tf.sigmoid(update), tf.tanh(candidate)


@with_gradient
def linear_recurrence(decays: tf.Tensor, drives: tf.Tensor, h0: tf.Tensor) -> tuple[tf.Tensor, Callable]:
    """Compute h[t] = decays[t] * h[t - 1] + drives[t]."""
    _, hs = scan(lambda h, row: (row[0] * h + row[1],) * 2, h0, (decays, drives))

    def gradient(dhs: tf.Tensor) -> State:
        def backward(dh: tf.Tensor, row: Nest) -> tuple[tf.Tensor, tf.Tensor]:
            d_output, decay = row
            return (dh + d_output) * decay, dh + d_output

        dh0, totals = scan(backward, tf.zeros_like(h0), (dhs, decays), reverse=True)
        return totals * _before(h0, hs, 1.0), totals, dh0

    return hs, gradient


@with_gradient
def _lstm(zs: tf.Tensor, kernel: tf.Tensor, keep: tf.Tensor, h0: tf.Tensor, c0: tf.Tensor) -> tuple[State, Callable]:
    def forward(state: State, row: Nest) -> tuple[State, Nest]:
        (h, c), (z, kept) = state, row
        z_input, z_forget, z_candidate, z_output = tf.split(z + (h * kept) @ kernel, 4, axis=-1)
        input_gate, forget_gate, output_gate = map(tf.sigmoid, (z_input, z_forget, z_output))
        candidate = tf.tanh(z_candidate)
        c = forget_gate * c * kept + input_gate * candidate
        h = output_gate * tf.tanh(c)
        return (h, c), (h, c, _join(input_gate, forget_gate, candidate, output_gate))

    (_, last_c), (hs, cs, gates) = scan(forward, (h0, c0), (zs, keep))

    def gradient(dhs: tf.Tensor, d_last_c: tf.Tensor) -> State:
        input_gate, forget_gate, candidate, output_gate = tf.split(gates, 4, axis=-1)
        squashed, transposed = tf.tanh(cs), tf.transpose(kernel)
        derivatives = _join(  # of c for the first three gates, and of h for the last
            candidate * input_gate * (1 - input_gate),
            _before(c0, cs, keep) * forget_gate * (1 - forget_gate),
            input_gate * (1 - candidate**2),
            squashed * output_gate * (1 - output_gate),
        )

        def backward(d_state: State, row: Nest) -> tuple[State, tf.Tensor]:
            d_output, derivative, h_by_c, c_by_c, kept = row
            dh = d_state[0] + d_output
            dc = d_state[1] + dh * h_by_c
            dz = derivative * _join(dc, dc, dc, dh)
            return (dz @ transposed * kept, dc * c_by_c), dz

        rows = dhs, derivatives, output_gate * (1 - squashed**2), forget_gate * keep, keep
        d_first, dzs = scan(backward, (tf.zeros_like(h0), d_last_c), rows, reverse=True)
        return dzs, kernel_gradient(_before(h0, hs, keep), dzs), None, *d_first

    return (hs, last_c), gradient


@with_gradient
def _gru(
    zs: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, keep: tf.Tensor, h0: tf.Tensor
) -> tuple[tf.Tensor, Callable]:
    def forward(h: tf.Tensor, row: Nest) -> tuple[tf.Tensor, Nest]:
        z, kept = row
        z_update, z_reset, z_candidate = tf.split(z, 3, axis=-1)
        h_update, h_reset, h_candidate = tf.split((h * kept) @ kernel + bias, 3, axis=-1)
        update, reset = tf.sigmoid(z_update + h_update), tf.sigmoid(z_reset + h_reset)
        candidate = tf.tanh(z_candidate + reset * h_candidate)
        h = update * h * kept + (1 - update) * candidate
        return h, (h, _join(update, reset, candidate, h_candidate))

    _, (hs, gates) = scan(forward, h0, (zs, keep))

    def gradient(dhs: tf.Tensor) -> State:
        update, reset, candidate, h_candidate = tf.split(gates, 4, axis=-1)
        before, transposed = _before(h0, hs, keep), tf.transpose(kernel)
        by_update, by_candidate = (before - candidate) * update * (1 - update), (1 - update) * (1 - candidate**2)
        by_reset = by_candidate * h_candidate * reset * (1 - reset)

        def backward(dh: tf.Tensor, row: Nest) -> tuple[tf.Tensor, Nest]:
            d_output, derivative, h_by_h, kept = row
            dh += d_output
            d_recurrent = derivative * _join(dh, dh, dh)
            return (d_recurrent @ transposed + dh * h_by_h) * kept, (dh, d_recurrent)

        rows = dhs, _join(by_update, by_reset, by_candidate * reset), update, keep
        dh0, (totals, d_recurrents) = scan(backward, tf.zeros_like(h0), rows, reverse=True)
        dzs = _join(by_update * totals, by_reset * totals, by_candidate * totals)
        return dzs, kernel_gradient(before, d_recurrents), tf.reduce_sum(d_recurrents, axis=[0, 1]), None, dh0

    return hs, gradient


def _join(*parts: tf.Tensor) -> tf.Tensor:
    return tf.concat(parts, axis=-1)


def _before(first: tf.Tensor, afters: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """Return the state that each step started from."""
    return tf.concat([first[None], afters[:-1]], axis=0) * keep
