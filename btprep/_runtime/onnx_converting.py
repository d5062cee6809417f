"""Converts a traced TensorFlow function to an ONNX model with tf2onnx, or says which operation stands in the way."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from tf2onnx import optimizer, tf_loader, tfonnx

from btprep._runtime.onnx_operators import OPSET

# tf2onnx's other optimisers take most of a conversion's time, and find little in these graphs.
OPTIMISERS = {
    "constants": optimizer.ConstFoldOptimizer,
    "identities": optimizer.IdentityOptimizer,
    "duplicates": optimizer.MergeDuplicatedNodesOptimizer,
}


class Unconvertible(Exception):
    """Raised when a function has no ONNX form that runs. `operation` is the one at fault, if that is known."""

    def __init__(self, reason: str, operation: tf.Operation | None) -> None:
        super().__init__(reason)
        self.operation = operation


def to_onnx(function: Any, defaults: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Convert a concrete function that takes named tensors and returns a dict, with its variables as they are now.

    An input that has one of the `defaults` may be left out when the model is run.
    """
    arguments = function.inputs[: len(function.inputs) - len(function.captured_inputs)]
    inputs = {x.name: x.op.name for x in arguments}
    by_name = dict(zip(sorted(function.structured_outputs), function.outputs, strict=True))
    outputs = {by_name[name].name: name for name in function.structured_outputs}
    with _logged_errors() as errors, tf.device("/CPU:0"):
        try:
            definition = tf_loader.from_function(function, list(inputs), list(outputs))
            with tf.Graph().as_default() as frozen:
                tf.import_graph_def(definition, name="")
                names = {"input_names": list(inputs), "output_names": list(outputs)}
                graph = tfonnx.process_tf_graph(frozen, opset=OPSET, tensors_to_rename=inputs | outputs, **names)
            if errors:
                raise ValueError(errors[0])
            model = optimizer.optimize_graph(graph, catch_errors=False, optimizers=OPTIMISERS).make_model("")
            onnxruntime.InferenceSession(model.SerializeToString(), _quiet())
        except Exception as error:  # neither library has a class of its own for what it cannot do
            reason = errors[0] if errors else str(error)
            raise Unconvertible(reason, _named_in(reason, function.graph)) from error
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in defaults.items())
    return model


def _quiet() -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


def _named_in(message: str, graph: tf.Graph) -> tf.Operation | None:
    """Find the operation whose name a message quotes. The nodes that are made from one begin with its name."""
    named = [x for x in graph.get_operations() if f"'{x.name}" in message or f"[{x.name}" in message]
    return max(named, key=lambda x: len(x.name), default=None)


@contextmanager
def _logged_errors() -> Iterator[list[str]]:
    """Collect the errors that tf2onnx logs, since it carries on past an operation that it does not know."""
    errors: list[str] = []

    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            errors.append(record.getMessage())

    logger, collector = logging.getLogger("tf2onnx"), Collector(logging.ERROR)
    propagated, logger.propagate = logger.propagate, False
    logger.addHandler(collector)
    try:
        yield errors
    finally:
        logger.removeHandler(collector)
        logger.propagate = propagated
