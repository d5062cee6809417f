from functools import partial

import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep.strategies.policies.core import Core, LayerNormLSTMCell
from btprep.strategies.policies.fused_cells import MinGRUCell

RNG = np.random.default_rng(0)
XS = tf.constant(RNG.normal(size=(6, 3, 5)), tf.float32)
KEEP = tf.constant(RNG.random((6, 3, 1)) > 0.3, tf.float32)

each_cell = pytest.mark.parametrize("kind", [keras.layers.LSTMCell, keras.layers.GRUCell, MinGRUCell])


class Sum(keras.layers.Layer):
    state_size = output_size = 1

    def call(self, x, states, training=False):
        return x + states[0], [x + states[0]]


def core_of(kind, units, static=False):
    core, rng = Core([kind(width) for width in units], static=static), np.random.default_rng(1)
    core.build((None, 5))
    core.set_weights([rng.normal(0, 0.5, weight.shape) for weight in core.weights])
    return core


def step_by_step(core, xs, recurrent_state, keep):
    """As acting does, which runs the stock cells."""
    outputs = []
    for t in range(len(xs)):
        output, recurrent_state = core(xs[t : t + 1], recurrent_state, keep[t : t + 1])
        outputs.append(output)
    return tf.concat(outputs, axis=0), recurrent_state


def with_gradients(core, run):
    recurrent_state = tf.constant(np.random.default_rng(2).normal(size=(3, core.recurrent_size)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch([XS, recurrent_state])
        outputs, last = run(XS, recurrent_state, KEEP)
        loss = tf.reduce_sum(tf.sin(outputs)) + tf.reduce_sum(last**2)
    return outputs, last, *tape.gradient(loss, [XS, recurrent_state, *(weight.value for weight in core.weights)])


@pytest.mark.parametrize("static", [False, True])
def test_the_state_restarts_with_an_episode_and_only_there(static):
    core = Core([Sum()], static=static)
    core.build((None, 1))
    starts = tf.constant([[1.0, 0], [0, 0], [1, 0], [0, 0]])
    inputs = tf.ones((4, 2, 1)), tf.constant([[9.0], [9.0]]), 1 - starts[..., None]
    for outputs, _ in (core(*inputs), step_by_step(core, *inputs)):
        assert outputs.numpy()[..., 0].T.tolist() == [[1, 2, 1, 2], [10, 11, 12, 13]]


@each_cell
@pytest.mark.parametrize(("units", "static"), [([4], False), ([4, 3], False), ([4, 3], True)])
def test_an_unroll_equals_single_steps_of_the_stock_cell_in_values_and_gradients(kind, units, static):
    core = core_of(kind, units, static)
    fast = tf.function(lambda: with_gradients(core, core), jit_compile=not static, autograph=False)()
    slow = with_gradients(core, lambda *inputs: step_by_step(core, *inputs))
    for ours, theirs in zip(fast, slow, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        keras.layers.LSTMCell,
        keras.layers.GRUCell,
        keras.layers.SimpleRNNCell,
        partial(keras.layers.LSTMCell, activation="relu"),
        partial(keras.layers.GRUCell, reset_after=False),
        partial(keras.layers.GRUCell, use_bias=False),
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_an_unroll_equals_keras_own_rnn(kind, batch):
    core, xs = core_of(kind, [4]), XS[:, :batch]
    outputs, recurrent_state = core(xs, tf.zeros((batch, core.recurrent_size)), tf.ones((6, batch, 1)))
    expected, *states = keras.layers.RNN(core.cells[0], True, return_state=True)(tf.transpose(xs, [1, 0, 2]))
    np.testing.assert_allclose(tf.transpose(outputs, [1, 0, 2]), expected, atol=1e-5)
    np.testing.assert_allclose(recurrent_state, tf.concat(states, axis=1), atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_only_the_loop_form_has_a_loop(static):
    core = core_of(keras.layers.GRUCell, [4], static)
    graph = tf.function(core, autograph=False).get_concrete_function(XS, tf.zeros((3, 4)), KEEP).graph
    assert any("While" in operation.type for operation in graph.get_operations()) != static


def test_the_layer_normalised_lstm_matches_numpy():
    core = core_of(LayerNormLSTMCell, [4])
    kernel, gain, shift = core.get_weights()

    def normalised(x, index):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * gain[index] + shift[index]

    h = c = np.zeros(4)
    for x in XS[:, 0]:
        i, f, g, o = (normalised(z, index) for index, z in enumerate(np.split(np.r_[x, h] @ kernel, 4)))
        c = c / (1 + np.exp(-f - 1)) + np.tanh(g) / (1 + np.exp(-i))
        h = np.tanh(normalised(c, 4)) / (1 + np.exp(-o))
    recurrent_state = core(XS[:, :1], tf.zeros((1, 8)), tf.ones((6, 1, 1)))[1]
    np.testing.assert_allclose(recurrent_state[0], np.r_[h, c], atol=1e-4)


def test_mingru_mixes_its_state_with_a_candidate_by_a_gate_of_the_input():
    core, state, expected = core_of(MinGRUCell, [4]), np.zeros((3, 4)), []
    kernel, bias = core.get_weights()
    for x, keep in zip(XS.numpy(), KEEP.numpy(), strict=True):
        gate, candidate = np.split(x @ kernel + bias, 2, axis=1)
        expected.append(state := state * keep + (np.tanh(candidate) - state * keep) / (1 + np.exp(-gate)))
    np.testing.assert_allclose(core(XS, tf.zeros((3, 4)), KEEP)[0], expected, atol=1e-6)
