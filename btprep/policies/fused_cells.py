"""A faster way to train Keras's LSTM and GRU cells, over the same weights.

Only what is truly sequential stays in the loops. The inputs are projected before the forward one, and the recurrent
kernel's gradient is one matmul after the backward one.
"""

from collections.abc import Callable

import keras
import tensorflow as tf

from btprep.graphs import Nest, dense, scan

USUAL_ACTIVATIONS = keras.activations.tanh, keras.activations.sigmoid

State = tuple[tf.Tensor, ...]  # the first part is the output
Gates = Callable[[tf.Tensor, tf.Tensor, State], State]


def fused_form_of(cell: keras.Layer) -> Callable[..., tuple[State, tf.Tensor]] | None:
    """For a stock cell with its usual activations and biases."""
    fused = {keras.layers.LSTMCell: unroll_lstm, keras.layers.GRUCell: unroll_gru}.get(type(cell))
    if fused is None or not (cell.use_bias and getattr(cell, "reset_after", True)):
        return None
    return fused if (cell.activation, cell.recurrent_activation) == USUAL_ACTIVATIONS else None


def unroll_lstm(cell: keras.layers.LSTMCell, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
    """The last state and the outputs, for `xs` [T, B, D]. `keep` [T, B, 1] is 0 where the state restarts."""
    projected = dense(xs, cell.kernel) + cell.bias
    return _unroll(_lstm_gates, projected, state, keep, cell.recurrent_kernel, tf.zeros_like(cell.bias))


def unroll_gru(cell: keras.layers.GRUCell, xs: tf.Tensor, state: State, keep: tf.Tensor) -> tuple[State, tf.Tensor]:
    input_bias, recurrent_bias = tf.unstack(cell.bias)
    projected = dense(xs, cell.kernel) + input_bias
    return _unroll(_gru_gates, projected, state, keep, cell.recurrent_kernel, recurrent_bias)


def _lstm_gates(from_input: tf.Tensor, from_state: tf.Tensor, state: State) -> State:
    admit, forget, candidate, emit = tf.split(from_input + from_state, 4, axis=-1)
    c = tf.sigmoid(forget) * state[1] + tf.sigmoid(admit) * tf.tanh(candidate)
    return tf.sigmoid(emit) * tf.tanh(c), c


def _gru_gates(from_input: tf.Tensor, from_state: tf.Tensor, state: State) -> State:
    (x_update, x_reset, x_new), (h_update, h_reset, h_new) = (tf.split(z, 3, axis=-1) for z in (from_input, from_state))
    update, reset = tf.sigmoid(x_update + h_update), tf.sigmoid(x_reset + h_reset)
    return (update * state[0] + (1 - update) * tf.tanh(x_new + reset * h_new),)


def _unroll(
    gates: Gates, projected: tf.Tensor, state: State, keep: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor
) -> tuple[State, tf.Tensor]:
    @tf.custom_gradient
    def run(projected: tf.Tensor, kernel: tf.Tensor, bias: tf.Tensor, *first: tf.Tensor) -> tuple[State, Callable]:
        def forward(state: State, row: Nest) -> tuple[State, Nest]:
            from_input, kept = row
            before = tuple(part * kept for part in state)
            from_state = before[0] @ kernel + bias
            after = gates(from_input, from_state, before)
            return after, (after[0], from_state, before)

        last, (outputs, from_states, befores) = scan(forward, first, (projected, keep))

        def gradient(d_outputs: tf.Tensor, *d_last: tf.Tensor) -> State:
            transposed = tf.transpose(kernel)

            def backward(d_after: State, row: Nest) -> tuple[State, Nest]:
                d_output, kept, inputs = row
                d_input, d_state, d_before = _pull_back(gates, inputs, (d_after[0] + d_output, *d_after[1:]))
                d_before = (d_before[0] + d_state @ transposed, *d_before[1:])
                return tuple(part * kept for part in d_before), (d_input, d_state)

            rows = d_outputs, keep, (projected, from_states, befores)
            d_first, (d_projected, d_states) = scan(backward, d_last, rows, reverse=True)
            h, d = (tf.reshape(x, [-1, x.shape[-1]]) for x in (befores[0], d_states))
            return d_projected, tf.matmul(h, d, transpose_a=True), tf.reduce_sum(d, axis=0), *d_first

        return (outputs, *last), gradient

    outputs, *last = run(projected, tf.convert_to_tensor(kernel), bias, *state)
    return tuple(last), outputs


def _pull_back(gates: Gates, inputs: Nest, d_after: State) -> Nest:
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        after = gates(*inputs)
    return tape.gradient(after, inputs, output_gradients=d_after, unconnected_gradients="zero")
