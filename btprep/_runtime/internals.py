"""Every private function of TensorFlow and Keras that btprep calls, each with the reason that no public one will do.

`tests/runtime/test_internals.py` has a test for each, which names it when an upgrade changes what it does.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from btprep._runtime import backend as _backend  # noqa: F401

# isort: split
import keras
import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context, record


def layers_in(layer: keras.Layer, *, itself: bool = True, nested: bool = True) -> list[keras.Layer]:
    """List the layers inside `layer`, outermost first. The public `layers` exists only on models, and is shallow."""
    return layer._flatten_layers(include_self=itself, recursive=nested)


def output_within(model: keras.Model, layer: keras.Layer) -> keras.KerasTensor:
    """Return a layer's output in a model's graph. `layer.output` is that of its first call, in whichever model."""
    graph = getattr(model, "_functional", model)  # as a Sequential has it
    (node,) = (x for nodes in graph._nodes_by_depth.values() for x in nodes if x.operation is layer)
    return node.outputs[0]


def add_function(name: str, definition: bytes) -> Callable[[], None]:
    """Register a serialised FunctionDef, and return a function that removes it. No public way keeps its name."""
    runtime = context.context()
    runtime.add_function_def(function_pb2.FunctionDef.FromString(definition))
    return partial(runtime.remove_function, name)


def call_function(name: str, tensors: Sequence[tf.Tensor], outputs: int) -> list[tf.Tensor]:
    """Run a function by its name. A public call checks each argument, which takes longer than a small graph runs."""
    return context.context().call_function(name.encode(), list(tensors), outputs) or []


def tensorflow_has_started() -> bool:
    """Return whether TensorFlow has started its threads. Every public way to ask would start them."""
    return getattr(context.context_safe(), "_initialized", False)


def unrecorded() -> AbstractContextManager:
    """Return a context that no open `GradientTape` records. The public way needs the tapes, which a layer lacks."""
    return record.stop_recording()


def record_gradient(name: str, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable) -> None:
    """Tell the open tapes of an operation's gradient. `tf.custom_gradient` keeps its graph for ever: 40 MB an agent."""
    record.record_operation(name, outputs, inputs, gradient)


def replace_layer(owner: keras.Layer, attribute: str, new: keras.Layer) -> None:
    """Put a layer in place of another. Keras would go on counting the old one's weights, even after `del`."""
    owner._tracker.untrack(getattr(owner, attribute))
    setattr(owner, attribute, new)
