"""Functions with the same graph share one compilation, and nothing else."""

import numpy as np
import pytest
import tensorflow as tf

from btprep._runtime.compiling import Compiled, Packed

X = np.arange(3.0)


def looped(weight, constant=2.0, operation=tf.add, swapped=False, key="y"):
    """What varies is inside a loop's body, which TensorFlow keeps as a function apart."""

    def step(count, y):
        pair = (y * constant, tf.reduce_sum(weight))
        return count + 1, operation(*(pair[::-1] if swapped else pair))

    return lambda x: {key: tf.while_loop(lambda count, _: count < 2, step, (0, x))[1]}


def compiled_as(function):
    """The name that XLA knows it by, once its result is seen to be that of running it eagerly."""
    compiled = Compiled(function, xla=True)
    np.testing.assert_equal(*(tf.nest.map_structure(np.asarray, f(tf.constant(X))) for f in (compiled, function)))
    (traced,) = compiled._ready.values()
    return traced.function.name


def test_the_same_graph_compiles_once_and_each_reads_its_own_variables():
    weights = [tf.Variable(X + n, name=f"weight{n}") for n in range(2)]
    assert compiled_as(looped(weights[0])) == compiled_as(looped(weights[1]))

    first, second = (Compiled(looped(weight), xla=True) for weight in weights)
    before = first(X)["y"], second(X)["y"]
    weights[1].assign(0 * X)
    np.testing.assert_array_equal(first(X)["y"], before[0])
    np.testing.assert_array_equal(second(X)["y"], 4 * X)


@pytest.mark.parametrize(
    "change",
    [{"constant": 3.0}, {"operation": tf.add}, {"swapped": True}],
    ids=lambda change: next(iter(change)),
)
def test_any_other_graph_compiles_apart(change):
    usual = {"weight": X, "operation": tf.subtract}
    one, other = (looped(**x | {"weight": tf.Variable(x["weight"])}) for x in (usual, usual | change))
    assert compiled_as(one) != compiled_as(other)


def test_a_variable_of_another_shape_is_read_whole():
    assert [Compiled(looped(tf.Variable(np.ones(n))), xla=True)(X)["y"][0] for n in (3, 4)] == [9, 12]


def test_a_shared_graph_gives_each_function_its_own_keys():
    weight = tf.Variable(X)
    assert compiled_as(looped(weight, key="y")) == compiled_as(looped(weight, key="z"))


def test_a_large_captured_constant_is_not_shared():
    tables = [tf.constant(np.full(1000, n, float)) for n in range(2)]
    assert [Compiled(lambda x, t=t: x + t[:3], xla=True)(X).numpy()[0] for t in tables] == [0, 1]


def test_packed_arrays_come_back_as_from_a_plain_call():
    def function(floats, rest):
        return {"sum": floats[0] + floats[1][:, :1], "rest": (~rest["flags"], rest["count"] * 2, rest["empty"])}

    packed, rng = Packed(function, xla=True), np.random.default_rng(0)
    for rows in (2, 3, 2):
        floats = rng.random((rows, 4)), rng.random((5, rows)).T
        rest = {"flags": rng.random(rows) > 0.5, "count": np.array(7, np.int32), "empty": np.zeros((rows, 0), "f")}
        tf.nest.map_structure(
            lambda ours, plain: np.testing.assert_array_equal(ours, plain, strict=True),
            packed(floats, rest),
            function(floats, rest),
        )
