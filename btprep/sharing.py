"""Equal graphs share one compilation in a process, whichever agent traced them."""

import copy
import hashlib
import threading
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

GRAPHS_KEPT = 64
LABELS = "_class", "_gradient_op_type", "_user_specified_name"  # attributes that hold names and change no value

_graphs: dict[str, Any] = {}  # by digest, the most recently used last
_graphs_lock = threading.Lock()


def shared(traced: Any) -> Any:
    """The concrete function `traced`, as the first one with the same graph, run on `traced`'s own variables.

    XLA knows a function by its name, which is new at each trace. So without this, every agent would compile afresh.
    """
    library = {function.signature.name: function for function in traced.graph.as_graph_def().library.function}
    shapes = [tf.raw_ops.VariableShape(input=x).numpy() for x in traced.captured_inputs if x.dtype == tf.resource]
    key = f"{_digest(traced.function_def, library)} {shapes} {traced.function_type.output}"
    with _graphs_lock:
        first = _graphs[key] = _graphs.pop(key, traced)
        if len(_graphs) > GRAPHS_KEPT:
            del _graphs[next(iter(_graphs))]
    twin = copy.copy(first)
    twin.set_external_captures(traced.captured_inputs)
    return twin


def _digest(function: Any, library: Mapping[str, Any]) -> str:
    """Of all that a FunctionDef computes: its operations, constants, shapes and wiring, but none of its names."""
    inputs, nodes = function.signature.input_arg, function.node_def
    places = {part.name: place for place, part in enumerate([*inputs, *nodes])}

    def wire(source: str) -> tuple:
        name, _, output = source.removeprefix("^").partition(":")
        return source.startswith("^"), places[name], output

    def attributes(owner: Any) -> list:
        return [(key, value(owner.attr[key])) for key in sorted(owner.attr) if key not in LABELS]

    def value(attribute: Any) -> object:
        called = [attribute.func] if attribute.HasField("func") else attribute.list.func
        return [(_digest(library[x.name], library), attributes(x)) for x in called] or attribute.SerializeToString()

    parts = (
        attributes(function),
        [(x.type, attributes(function.arg_attr[place])) for place, x in enumerate(inputs)],
        [(node.op, node.device, list(map(wire, node.input)), attributes(node)) for node in nodes],
        [wire(function.ret[x.name]) for x in function.signature.output_arg],
        sorted(map(wire, function.control_ret.values())),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()
