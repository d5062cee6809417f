import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

from btprep._runtime.graphs import kernel_gradient, matmul, with_gradient
from tests.helpers import BARS, ROUND, small_agent

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("leading", "widths"), [((16,), (3, 5)), ((3, 4), (5, 3)), ((7,), (2, 2)), ((0,), (2, 3))])
@pytest.mark.parametrize("known", [True, False])
def test_a_kernels_gradient_is_the_sum_of_outer_products(leading, widths, known):
    x, dy = (RNG.normal(size=(*leading, width)) for width in widths)
    specs = [tf.TensorSpec([leading[0] if known else None, *part.shape[1:]], tf.float64) for part in (x, dy)]
    expected = (x[..., :, None] * dy[..., None, :]).sum(axis=tuple(range(len(leading))))
    np.testing.assert_allclose(tf.function(kernel_gradient, specs, autograph=False)(x, dy), expected)


def test_matmul_has_the_gradients_of_the_plain_one():
    x, kernel = tf.constant(RNG.normal(size=(8, 3))), tf.Variable(RNG.normal(size=(3, 2)))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        ours, plain = tf.sin(matmul(x, kernel)), tf.sin(x @ kernel)
    tf.nest.map_structure(np.testing.assert_allclose, *(tape.gradient(y, [x, kernel]) for y in (ours, plain)))


@pytest.mark.parametrize("run", [lambda f: f(), lambda f: tf.function(f, autograph=False)()], ids=["eager", "graph"])
def test_an_open_tape_uses_the_given_gradient(run):
    @with_gradient
    def twice(x):
        return 2 * x, lambda dy: [7 * dy]

    def slope():
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(1.0))
            y = twice(x)
        return tape.gradient(y, x)

    assert run(slope) == 7


def test_an_agent_leaves_no_graph_behind():
    def graphs_alive():
        gc.collect()
        return weakref.WeakSet(x for x in gc.get_objects() if issubclass(type(x), tf.Graph))

    small_agent().fit(BARS, ROUND)  # its graphs are kept, for others to share
    before = graphs_alive()
    small_agent(seed=1).fit(BARS, ROUND)
    assert not [graph for graph in graphs_alive() if graph not in before]
