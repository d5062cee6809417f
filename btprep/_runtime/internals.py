"""Every private function of TensorFlow and Keras that btprep calls, each with the reason that no public one will do.

`tests/runtime/test_internals.py` has a test for each, which names it when an upgrade changes what it does.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from btprep._runtime import backend as _backend  # noqa: F401

# isort: split
import keras
import tensorflow as tf
from tensorflow.python.eager import record

ConcreteFunction = Any


def layers_in(layer: keras.Layer, *, itself: bool = True, nested: bool = True) -> list[keras.Layer]:
    """The layers inside `layer`, the outer ones first. Only a model lists its layers in public, and not in depth."""
    return layer._flatten_layers(include_self=itself, recursive=nested)


def output_within(model: keras.Model, layer: keras.Layer) -> keras.KerasTensor:
    """A layer's output in a model's graph. `layer.output` is that of its first call, which may be in another model."""
    graph = getattr(model, "_functional", model)  # as a Sequential has it
    (node,) = (x for nodes in graph._nodes_by_depth.values() for x in nodes if x.operation is layer)
    return node.outputs[0]


def call_unchecked(
    function: ConcreteFunction, tensors: Sequence[tf.Tensor], captures: Sequence[tf.Tensor] | None = None
) -> Any:
    """Call a traced function. The public call checks each argument, which takes longer than a small graph runs.

    `captures` stand in for the variables that it captured.
    """
    return function._call_flat(tensors, function.captured_inputs if captures is None else captures)


def with_captures_of(function: ConcreteFunction, other: ConcreteFunction) -> ConcreteFunction:
    """`function`, run on the variables that `other` captured. It keeps its name, by which XLA finds its compilation."""
    twin = copy.copy(function)
    twin.set_external_captures(other.captured_inputs)
    return twin


def unrecorded() -> AbstractContextManager:
    """A block that no open `GradientTape` sees. The public way needs the tapes, which a layer is not given."""
    return record.stop_recording()


def record_gradient(name: str, outputs: Sequence[tf.Tensor], inputs: Sequence[tf.Tensor], gradient: Callable) -> None:
    """Tell the open tapes of an operation's gradient. `tf.custom_gradient` keeps its graph for ever: 40 MB an agent."""
    record.record_operation(name, outputs, inputs, gradient)


def replace_layer(owner: keras.Layer, attribute: str, new: keras.Layer) -> None:
    """Put a layer in place of another. Keras would go on counting the old one's weights, even after `del`."""
    owner._tracker.untrack(getattr(owner, attribute))
    setattr(owner, attribute, new)
