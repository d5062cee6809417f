"""Each operation that btprep converts for itself gives in ONNX Runtime what it gives in TensorFlow."""

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx

from tests.helpers import run_python

AWKWARD = np.array([0, 1, -1, 2.5, -2.5, 1e-17, -1e-9, 0.3, 123456.789, 1e300, np.inf, -np.inf, np.nan])
X, Y = (each.copy() for each in np.meshgrid(AWKWARD, AWKWARD))
RANDOM = np.random.default_rng(0).normal(size=X.shape)


def integers(z):
    return tf.cast(tf.round(3 * z), tf.int64)


def segments(z):
    return tf.cast(z > 0, tf.int32) + 2 * tf.cast(z > 1, tf.int32)  # no value has segment 2


CASES = {
    "where": lambda x, y, z: tf.where(z > 0, x, y),
    "where_of_booleans": lambda x, y, z: tf.where(z > 0, x > 0, y > 0),
    "maximum": lambda x, y, z: tf.maximum(x, y),
    "minimum": lambda x, y, z: tf.minimum(x, y),
    "maximum_of_integers": lambda x, y, z: tf.maximum(integers(z), 1),
    "reduce_max": lambda x, y, z: tf.reduce_max(tf.stack([x, y]), axis=0),
    "reduce_min": lambda x, y, z: tf.reduce_min(tf.stack([x, y], 2), axis=[-1], keepdims=True),
    "reduce_min_of_integers": lambda x, y, z: tf.reduce_min(integers(z), axis=1),
    "sign": lambda x, y, z: tf.sign(x),
    "is_finite": lambda x, y, z: tf.math.is_finite(x),
    "is_inf": lambda x, y, z: tf.math.is_inf(x),
    "cos": lambda x, y, z: tf.cos(z),
    "log": lambda x, y, z: tf.math.log(x),
    "log1p": lambda x, y, z: tf.math.log1p(x),
    "expm1": lambda x, y, z: tf.math.expm1(x),
    "round": lambda x, y, z: tf.round(x),
    "floor_divide": lambda x, y, z: z // 0.25,
    "floor_divide_integers": lambda x, y, z: (integers(z) - 2**40) // 7,
    "modulo": lambda x, y, z: tf.cast(integers(z), tf.float64) % 3,
    "one_hot": lambda x, y, z: tf.one_hot(integers(z), 3),
    "one_hot_first": lambda x, y, z: tf.one_hot(integers(z), 3, 2.0, -1.0, axis=0),
    "reshape_nothing": lambda x, y, z: tf.concat([tf.reshape(z[:0, 0], [1, 13, 0]), z[None]], axis=2),
    "unstack": lambda x, y, z: tf.unstack(z, axis=-1)[3],
    "split": lambda x, y, z: tf.split(z[1:], 3)[1],
    "split_unevenly": lambda x, y, z: tf.split(z, [2, 0, -1, 4], axis=1)[2],
    "sort": lambda x, y, z: tf.sort(z),
    "argsort": lambda x, y, z: tf.argsort(1 + 1e-10 * z),
    "search_left": lambda x, y, z: tf.searchsorted(tf.sort(tf.round(z)), tf.round(2 * z)),
    "search_right": lambda x, y, z: tf.searchsorted(tf.sort(tf.round(z)), tf.round(2 * z), "right"),
    "segment_sum": lambda x, y, z: tf.math.unsorted_segment_sum(z, segments(z), 4),
    "segment_max": lambda x, y, z: tf.math.unsorted_segment_max(z, segments(z), 4),
    "convolve": lambda x, y, z: tf.nn.conv1d(z[None], RANDOM.T.reshape(-1)[:78].reshape(3, 13, 2), 1, "VALID"),
    "convolve_float32": lambda x, y, z: tf.nn.conv1d(tf.cast(z[None] > 0, tf.float32), tf.ones([3, 13, 2]), 2, "SAME"),
}


@pytest.mark.parametrize("opset", [13, 18])
def test_each_gives_what_tensorflow_does_on_blanks_infinities_and_tiny_values(opset):
    def every_case(x, y, z):
        return {name: case(x, y, z) for name, case in CASES.items()}

    specs = [tf.TensorSpec(X.shape, tf.float64, name) for name in "xyz"]
    model, _ = tf2onnx.convert.from_function(tf.function(every_case, autograph=False), specs, opset)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    found = session.run(list(CASES), {"x": X, "y": Y, "z": RANDOM})
    for ours, (name, theirs) in zip(found, every_case(*map(tf.constant, (X, Y, RANDOM))).items(), strict=True):
        np.testing.assert_allclose(ours, theirs.numpy(), 1e-13, strict=True, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("imports", ["btprep, tf2onnx.convert", "tf2onnx.convert, btprep"])
def test_tf2onnx_has_them_whichever_is_imported_first(imports):
    code = f"import {imports}; print('LowerBound' in tf2onnx.handler.tf_op.create_mapping(15, None))"
    assert run_python(code).strip() == "True"
