"""Each private function of TensorFlow or Keras that btprep calls. If one fails here, an upgrade has changed it."""

import ast
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

from btprep._runtime import internals


def test_keras_flatten_layers_lists_nested_layers_with_the_outer_first():
    dense = keras.layers.Dense(1)
    inner = keras.layers.TimeDistributed(dense)
    outer = keras.layers.TimeDistributed(inner)
    assert internals.layers_in(outer) == [outer, inner, dense]
    assert internals.layers_in(outer, itself=False) == [inner, dense]
    assert internals.layers_in(outer, itself=False, nested=False) == [inner]


def test_keras_nodes_by_depth_find_a_layers_output_in_each_model_that_calls_it():
    shared, first = keras.layers.Dense(1), keras.Input((2,))
    functional = keras.Model(first, keras.layers.ReLU()(output := shared(first)))
    sequential = keras.Sequential([keras.Input((3, 2)), shared])
    assert internals.output_within(functional, shared) is output
    assert internals.output_within(sequential, shared).shape == (None, 3, 1)


def test_tensorflow_runs_a_function_under_the_name_that_it_was_added_with_until_it_is_removed():
    weight = tf.Variable(2.0)
    definition = (
        tf.function(lambda x: weight * x, autograph=False).get_concrete_function(tf.TensorSpec([])).function_def
    )
    definition.signature.name = "scaled"
    remove = internals.add_function("scaled", definition.SerializeToString())
    assert internals.call_function("scaled", [tf.constant(3.0), tf.Variable(5.0).handle], 1)[0] == 15
    remove()
    with pytest.raises(tf.errors.NotFoundError):
        internals.call_function("scaled", [tf.constant(3.0), weight.handle], 1)


def test_tensorflow_stop_recording_hides_operations_from_a_tape():
    x = tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with internals.unrecorded():
            y = x * x
    assert tape.gradient(y, x) is None


def test_tensorflow_record_operation_gives_a_tape_the_declared_gradient():
    x, y = tf.constant(3.0), tf.constant(np.float32(4))
    with tf.GradientTape() as tape:
        tape.watch(x)
        internals.record_gradient("made up", [y], [x], lambda dy: [7 * dy])
    assert tape.gradient(y, x) == 7


def test_tensorflows_context_says_that_it_has_started():
    tf.constant(1.0) + 1
    assert internals.tensorflow_has_started() is True


def test_no_other_module_reaches_for_them():
    private = {"_flatten_layers", "_call_flat", "set_external_captures", "_nodes_by_depth"}
    for path in set(Path(internals.__file__).parents[1].rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            assert getattr(node, "attr", None) not in private, path
            assert not (getattr(node, "module", None) or "").startswith(("tensorflow.python", "keras.src")), path


def test_a_layer_that_is_replaced_leaves_no_weights_behind():
    owner, old, new = keras.Layer(), keras.layers.Dense(1), keras.layers.Dense(1)
    for layer in (old, new):
        layer.build((None, 1))
    owner.part = old
    internals.replace_layer(owner, "part", new)
    assert list(map(id, owner.weights)) == list(map(id, new.weights))
