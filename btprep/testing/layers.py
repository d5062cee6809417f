"""The check of a preprocessing layer."""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from btprep._runtime.internals import layers_in
from btprep.encoders.probes import short_inputs_allowed
from btprep.layers import CausalLayer
from btprep.layers.base import is_stock
from btprep.layers.causality import agree, disturbances, example_input, input_columns, look_ahead
from btprep.layers.cross_sections import CrossSectional

_SINGLE_BARS = 150
_IN_NEW_PROCESS = "BTPREP_CHECKING_RELOAD"
_RELOAD = """
import importlib, json, sys

job = json.load(sys.stdin)
sys.path[:] = job["path"]
import btprep.layers, keras, numpy as np

classes = {name: getattr(importlib.import_module(module), kind) for name, (module, kind) in job["classes"].items()}
for stem in job["stems"]:
    model = keras.saving.load_model(stem + ".keras", custom_objects=classes)
    np.save(stem + ".out.npy", model(np.load(stem + ".in.npy")))
"""


def check_layer(layer: keras.Layer, x: np.ndarray | None = None, *, reload: bool = True) -> None:
    """Check a preprocessing layer of your own, `[B, N, C] -> [B, N, C']`, as btprep's are checked.

    It must be causal; give finite values and gradients on flat prices and spikes; and give the same under XLA, at an
    unknown length, and after saving and loading. A `CausalLayer` must also keep its declared warm-up and lookback, and
    equal one pass when it is stepped bar by bar or in uneven chunks.

    Args:
        layer: the Keras layer.
        x: an input, longer than the lookback. By default it is made up to suit the layer's columns.
        reload: whether to save it and load it in a new process, which takes some seconds.

    Raises:
        AssertionError: which says what is wrong.
    """
    if os.environ.get(_IN_NEW_PROCESS):  # the file that defines the layer checks it too, on import
        return
    x = _input_for(layer) if x is None else np.asarray(x, np.float64)
    y = _run(layer, x)
    checks = [_check_shape, _check_causal, _check_finite, _check_xla, _check_any_length]
    if isinstance(layer, CausalLayer):
        checks += [_check_lookback, _check_steps]
    for check in checks:
        check(layer, x, y)
    if reload:
        _check_reload([(layer, x)])


def _input_for(layer: keras.Layer) -> np.ndarray:
    """Make up an input with the layer's columns that is longer than its lookback."""
    lookback = getattr(layer, "lookback", 0)
    return example_input(input_columns(layer), 100 + int(layer.warmup if np.isinf(lookback) else lookback))


def _columns(layer: keras.Layer, x: np.ndarray) -> Sequence[str]:
    return getattr(layer, "columns", None) or [""] * x.shape[2]


def _run(layer: keras.Layer, x: np.ndarray) -> np.ndarray:
    with short_inputs_allowed():
        return np.asarray(layer(tf.constant(x)))


def _require(layer: keras.Layer, holds: object, fault: str) -> None:
    if not holds:
        raise AssertionError(f"{type(layer).__name__} {fault}.")


def _require_equal(layer: keras.Layer, a: np.ndarray, y: np.ndarray, when: str) -> None:
    _require(layer, np.shape(a) == y.shape, f"gives shape {np.shape(a)} in place of {y.shape} {when}")
    _require(layer, agree(a, y, y).all(), f"differs by up to {np.abs(a - y).max():.3g} {when}")


def _check_shape(layer: keras.Layer, x: np.ndarray, y: np.ndarray) -> None:
    _require(layer, y.ndim == 3 and y.shape[:2] == x.shape[:2], f"turns {x.shape} into {y.shape}: keep every row")
    if isinstance(layer, CausalLayer):
        declared = layer.compute_output_shape(x.shape)[2]
        _require(layer, y.shape[2] == declared, f"gives {y.shape[2]} channels, not {declared}: name them in `parts`")
        _require(layer, y.dtype == layer.compute_dtype, f"gives {y.dtype} in place of {layer.compute_dtype}")
    _require_equal(layer, _run(layer, x), y, "when it is called again")


def _check_causal(layer: keras.Layer, x: np.ndarray, y: np.ndarray) -> None:
    fault = look_ahead(lambda other: _run(layer, other), x, _columns(layer, x))
    _require(layer, not fault, f"looks ahead: {fault}")
    if not isinstance(layer, CrossSectional):  # whose batch is the assets
        _require_equal(layer, _run(layer, x[-1:]), y[-1:], "when a series is taken out of its batch")


def _check_finite(layer: keras.Layer, x: np.ndarray, y: np.ndarray) -> None:
    later, whole = (disturbances(x, row, _columns(layer, x)) for row in (x.shape[1] // 2, 0))
    cases = {"ordinary prices": x, "flat prices": whole["flat prices"], "prices that go flat": later["flat prices"]}
    for name, values in (cases | {"a spike": later["a spike"]}).items():
        inputs = tf.constant(values)
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = layer(inputs)
        _require(layer, np.isfinite(outputs).all(), f"is not finite on {name}, warm-up included")
        gradients = tape.gradient(outputs, [inputs, *layer.trainable_weights], unconnected_gradients="zero")
        finite = all(np.isfinite(tf.convert_to_tensor(each)).all() for each in gradients)
        _require(layer, finite, f"has a gradient that is not finite on {name}")


def _check_xla(layer: keras.Layer, x: np.ndarray, y: np.ndarray) -> None:
    _check_graph(layer, x, y, tf.function(layer, jit_compile=True), "under XLA")


def _check_any_length(layer: keras.Layer, x: np.ndarray, y: np.ndarray) -> None:
    graph = tf.function(layer, input_signature=[tf.TensorSpec([None, None, x.shape[2]], tf.float64)])
    _check_graph(layer, x, y, graph, "in a graph for inputs of any length")


def _check_graph(layer: keras.Layer, x: np.ndarray, y: np.ndarray, graph: Callable, way: str) -> None:
    """Check that `graph` gives the layer's eager output, on `x` and on flat prices."""
    flat = disturbances(x, 0, _columns(layer, x))["flat prices"]
    _require_equal(layer, graph(x), y, way)
    _require(layer, agree(graph(flat), _run(layer, flat), y).all(), f"differs on flat prices {way}")


def _check_lookback(layer: CausalLayer, x: np.ndarray, y: np.ndarray) -> None:
    _require(layer, 0 <= layer.warmup <= layer.lookback, "must have 0 <= warmup <= lookback")
    if np.isinf(layer.lookback):
        return
    lookback = int(layer.lookback)
    _require(layer, x.shape[1] > lookback + 1, f"needs an input of more than {lookback + 1} rows to be checked")
    for start in np.unique(np.linspace(1, x.shape[1] - lookback - 1, 8).astype(int)):
        settled = agree(_run(layer, x[:, start:])[:, lookback:], y[:, start + lookback :], y, tolerance=1e-7)
        fault = f"still depends on where its input began after {lookback} rows. Its warm-up or lookback is too short"
        _require(layer, settled.all(), fault)


def _check_steps(layer: CausalLayer, x: np.ndarray, y: np.ndarray) -> None:
    """Check that stepping through the input in chunks gives the output of one pass."""
    singles = range(1, min(layer.warmup + 10, _SINGLE_BARS))
    uneven = itertools.accumulate([2, 1, 7, 33, 3, 64])
    for way, cuts in {"bar by bar": singles, "in uneven chunks": uneven}.items():
        state, outputs = layer.initial_state(len(x)), []
        shapes = tf.nest.map_structure(np.shape, state)
        for chunk in np.split(x, [cut for cut in cuts if cut < x.shape[1]], axis=1):
            output, state = layer.step(tf.constant(chunk, layer.compute_dtype), state)
            outputs.append(output)
        _require_equal(layer, np.concatenate(outputs, axis=1), y, f"from one pass when it is stepped {way}")
        _require(layer, tf.nest.map_structure(np.shape, state) == shapes, "must keep the shape of its state")


def _check_reload(cases: Sequence[tuple[keras.Layer, np.ndarray]]) -> None:
    """Check that each layer gives the same after saving and loading in a new process.

    A class from a script or a notebook cannot be imported there, so then the models load in this one.
    """
    own = {type(each) for layer, _ in cases for each in layers_in(layer) if _is_users(type(each))}
    classes = {keras.saving.get_registered_name(kind): kind for kind in own}
    with tempfile.TemporaryDirectory() as folder:
        stems = [str(Path(folder, str(number))) for number in range(len(cases))]
        for stem, (layer, x) in zip(stems, cases, strict=True):
            inputs = keras.Input((None, x.shape[2]), dtype="float64")
            keras.Model(inputs, layer(inputs)).save(f"{stem}.keras")
            np.save(f"{stem}.in.npy", x)
        if all(map(_is_importable, own)):
            outputs = _load_elsewhere(stems, classes)
        else:
            models = (keras.saving.load_model(f"{stem}.keras", classes) for stem in stems)
            outputs = [_run(model, x) for model, (_, x) in zip(models, cases, strict=True)]
    for (layer, x), output in zip(cases, outputs, strict=True):
        _require_equal(layer, output, _run(layer, x), "after saving and loading")


def _load_elsewhere(stems: list[str], classes: dict[str, type]) -> list[np.ndarray]:
    """Load and run the saved models in a new process, and return their outputs."""
    homes = {name: (kind.__module__, kind.__name__) for name, kind in classes.items()}
    job = json.dumps({"path": sys.path, "stems": stems, "classes": homes})
    environment = os.environ | {_IN_NEW_PROCESS: "1"}
    child = subprocess.run([sys.executable, "-c", _RELOAD], input=job, env=environment, capture_output=True, text=True)
    if child.returncode:
        raise AssertionError(f"The saved layer does not load in a new process:\n{child.stderr[-2000:]}")
    return [np.load(f"{stem}.out.npy") for stem in stems]


def _is_users(kind: type) -> bool:
    return not is_stock(kind) and not kind.__module__.startswith("keras.")


def _is_importable(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package != "__main__" and kind.__qualname__ == kind.__name__ and bool(PathFinder.find_spec(package))
