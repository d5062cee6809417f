import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep.policies.core import RecurrentCore

RNG = np.random.default_rng(0)
XS = tf.constant(RNG.normal(size=(6, 3, 5)), tf.float32)
STARTS = tf.constant(RNG.random((6, 3)) < 0.3)

each_cell = pytest.mark.parametrize("kind", [keras.layers.LSTMCell, keras.layers.GRUCell])


class Sum(keras.layers.Layer):
    state_size = output_size = 1

    def call(self, x, states, training=False):
        return x + states[0], [x + states[0]]


def core_of(kind, units, static=False):
    core, rng = RecurrentCore([kind(width) for width in units], static=static), np.random.default_rng(1)
    core.build((None, 5))
    core.set_weights([rng.normal(0, 0.5, weight.shape) for weight in core.weights])
    return core


def step_by_step(core, xs, memory, starts):
    outputs = []
    for x, start in zip(tf.unstack(xs), tf.unstack(starts), strict=True):
        output, memory = core.step(x, memory, start)
        outputs.append(output)
    return tf.stack(outputs), memory


def with_gradients(core, run):
    memory = tf.constant(np.random.default_rng(2).normal(size=(3, core.memory_size)), tf.float32)
    with tf.GradientTape() as tape:
        tape.watch([XS, memory])
        outputs, last = run(XS, memory, STARTS)
        loss = tf.reduce_sum(tf.sin(outputs)) + tf.reduce_sum(last**2)
    return outputs, last, *tape.gradient(loss, [XS, memory, *(weight.value for weight in core.weights)])


@pytest.mark.parametrize("static", [False, True])
def test_the_state_restarts_with_an_episode_and_only_there(static):
    core = RecurrentCore([Sum()], static=static)
    inputs = tf.ones((4, 2, 1)), tf.constant([[9.0], [9.0]]), tf.constant([[1, 0], [0, 0], [1, 0], [0, 0]]) > 0
    for outputs, _ in (core.unroll(*inputs), step_by_step(core, *inputs)):
        assert outputs.numpy()[..., 0].T.tolist() == [[1, 2, 1, 2], [10, 11, 12, 13]]


@each_cell
@pytest.mark.parametrize(("units", "static"), [([4], False), ([4, 3], False), ([4, 3], True)])
def test_an_unroll_equals_single_steps_of_the_stock_cell_in_values_and_gradients(kind, units, static):
    core = core_of(kind, units, static)
    fast = tf.function(lambda: with_gradients(core, core.unroll), jit_compile=not static, autograph=False)()
    slow = with_gradients(core, lambda *inputs: step_by_step(core, *inputs))
    for ours, theirs in zip(fast, slow, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@each_cell
@pytest.mark.parametrize("batch", [1, 3])
def test_an_unroll_equals_keras_own_rnn(kind, batch):
    core, xs = core_of(kind, [4]), XS[:, :batch]
    outputs, memory = core.unroll(xs, tf.zeros((batch, core.memory_size)), tf.zeros((6, batch), tf.bool))
    expected, *states = keras.layers.RNN(core.cells[0], True, return_state=True)(tf.transpose(xs, [1, 0, 2]))
    np.testing.assert_allclose(tf.transpose(outputs, [1, 0, 2]), expected, atol=1e-5)
    np.testing.assert_allclose(memory, tf.concat(states, axis=1), atol=1e-5)


@pytest.mark.parametrize("static", [False, True])
def test_only_the_loop_form_has_a_loop(static):
    core = core_of(keras.layers.GRUCell, [4], static)
    graph = tf.function(core.unroll, autograph=False).get_concrete_function(XS, tf.zeros((3, 4)), STARTS).graph
    assert any("While" in operation.type for operation in graph.get_operations()) != static
