"""Traced graphs that are named after what they compute, and so are compiled once, in this process or an earlier one.

XLA knows a function by its name, and TensorFlow gives a new name at each trace.
"""

import hashlib
import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from btprep._runtime import internals, xla
from btprep._runtime.graphs import Nest

GRAPHS_KEPT = 64
LABELS = "_class", "_gradient_op_type", "_user_specified_name"  # attributes that hold names and change no value

_recent: deque["NamedGraph"] = deque(maxlen=GRAPHS_KEPT)  # so that the next agent of the same design finds them ready


class NamedGraph:
    """A concrete function's graph under a digest of its content. TensorFlow can run it while this object lives.

    Equal graphs get the same name only if they have the same `salt`.
    """

    def __init__(self, concrete: Any, salt: str) -> None:
        library = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
        functions: dict[str, bytes] = {}  # FunctionDefs by name, each after those that it calls
        self.name = _add_renamed(concrete.function_def, library, salt, functions)
        self._results = tf.nest.map_structure(lambda x: None if x is None else True, concrete.structured_outputs)
        self._count = tf.nest.flatten(self._results).count(True)
        for name, definition in functions.items():
            weakref.finalize(self, internals.add_function(name, definition)).atexit = False
        _recent.append(self)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Nest:
        """Run the graph on its arguments, followed by what it captured."""
        results = iter(internals.call_function(self.name, tensors, self._count))
        return tf.nest.map_structure(lambda is_tensor: is_tensor and next(results), self._results)


def _add_renamed(original: Any, library: Mapping[str, Any], salt: str, functions: dict[str, bytes]) -> str:
    """Add a FunctionDef, with its parts named by their places and itself by its digest, and return that name."""
    function = type(original)()
    function.CopyFrom(original)
    signature, returned = function.signature, dict(function.ret)
    names = {part.name: f"n{place}" for place, part in enumerate([*signature.input_arg, *function.node_def])}

    def wire(source: str) -> str:
        name, colon, output = source.removeprefix("^").partition(":")
        return "^" * source.startswith("^") + names[name] + colon + output

    for owner in [function, *function.arg_attr.values(), *function.node_def]:
        for key in list(owner.attr):
            value = owner.attr[key]
            if key in LABELS:
                del owner.attr[key]
            for called in [value.func] if value.HasField("func") else value.list.func:
                called.name = _add_renamed(library[called.name], library, salt, functions)
    for node in function.node_def:
        node.input[:] = map(wire, node.input)
        node.ClearField("experimental_debug_info")
    for part in [*signature.input_arg, *function.node_def]:
        part.name = names[part.name]
    signature.control_output[:] = sorted(map(wire, function.control_ret.values()))
    function.ClearField("control_ret")
    function.control_ret.update({name: name for name in signature.control_output})
    function.ClearField("ret")
    for place, output in enumerate(signature.output_arg):
        function.ret[f"r{place}"], output.name = wire(returned[output.name]), f"r{place}"

    signature.name = salt
    signature.name = f"{xla.PREFIX}_" + hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]
    functions.setdefault(signature.name, function.SerializeToString(deterministic=True))
    return signature.name
