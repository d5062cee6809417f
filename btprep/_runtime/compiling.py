"""Compiled functions: cheap to call, shared between equal graphs, and open to Ctrl-C while they compile."""

import hashlib
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime.graphs import Nest
from btprep._runtime.internals import call_unchecked, with_captures_of
from btprep._runtime.interrupts import on_daemon_thread
from btprep._runtime.limits import visible_cores
from btprep._runtime.packing import Packing
from btprep.errors import BtprepWarning
from btprep.timers import timer

GRAPHS_KEPT = 64
LABELS = "_class", "_gradient_op_type", "_user_specified_name"  # attributes that hold names and change no value

_graphs: dict[str, Any] = {}  # by digest, the most recently used last
_graphs_lock = threading.Lock()


class Snapshot:
    """Copies of some variables as they are now, on which a `Compiled` function can run in their place."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        self._originals = list(variables)  # kept, so that no other handle can take one's id
        self._copies = {id(x.handle): tf.Variable(x.read_value(), trainable=False) for x in self._originals}
        self._captures: dict[Any, list[tf.Tensor]] = {}

    def captures(self, function: Any) -> list[tf.Tensor]:
        """What the concrete `function` captured, with the copies in place of the originals."""
        if function not in self._captures:
            copies, captured = self._copies, function.captured_inputs
            self._captures[function] = [copies[id(x)].handle if id(x) in copies else x for x in captured]
        return self._captures[function]


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool, xla_inside: bool = False) -> None:
        """`xla_inside` is for a plain graph that calls functions which XLA compiles."""
        self._function, self._xla, self._xla_inside = function, xla, xla_inside
        self._ready: dict[tuple, Any] = {}

    def __call__(self, *args: Nest, weights: Snapshot | None = None) -> Nest:
        given = tf.nest.flatten(args)
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in given]
        # A tensor is slow to tell its shape.
        layout = tuple(
            (y.dtype, *(x if type(x) is np.ndarray else y).shape) for x, y in zip(given, arrays, strict=True)
        )
        if ready := self._ready.get(layout):
            return call_unchecked(ready, arrays, weights.captures(ready) if weights else None)

        def compile_and_run() -> Nest:
            flat = tf.function(
                lambda *xs: self._function(*tf.nest.pack_sequence_as(args, xs)), jit_compile=self._xla, autograph=False
            ).get_concrete_function(*arrays)
            flat = shared(flat) if self._xla or self._xla_inside else flat
            result = call_unchecked(flat, arrays, weights.captures(flat)) if weights else flat(*arrays)
            self._ready[layout] = flat
            return result

        with timer("compiling"):
            return on_daemon_thread(compile_and_run, "btprep-compile")


class Packed:
    """A `Compiled` function from NumPy arrays to NumPy arrays, for one that takes or gives dozens."""

    def __init__(self, function: Callable[..., Nest], *, xla: bool) -> None:
        self._function, self._xla = function, xla
        self._ready: dict[tuple, Callable[[Nest], Nest]] = {}

    def __call__(self, *args: Nest) -> Nest:
        layout = tuple((x.dtype.char, x.shape) for x in optree.tree_leaves(args))
        if layout not in self._ready:
            self._ready[layout] = self._prepare(Packing(args))
        return self._ready[layout](args)

    def _prepare(self, arguments: Packing) -> Callable[[Nest], Nest]:
        results: Any = None  # their packing, which tracing finds out

        def on_vector(vector: tf.Tensor) -> tf.Tensor:
            nonlocal results
            result = self._function(*arguments.unpack(vector))
            results = Packing(result)
            return results.pack(result)

        compiled = Compiled(on_vector, xla=self._xla)

        def call(args: Nest) -> Nest:
            vector = compiled(arguments.pack(args)).numpy()
            return results.unpack(vector)

        return call


def tensorflow_threads() -> int:
    """The threads that TensorFlow has for one operation. Their number changes the order of its sums."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or visible_cores()


def cores() -> int:
    """How many compiled calls can usefully run at once. A GPU takes them one at a time."""
    return 1 if tf.config.get_visible_devices("GPU") else tensorflow_threads()


def to_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(tf.constant, nest)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x.numpy(), nest)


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
    return with_captures_of(first, traced)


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


def ask_for_threads(count: int | None) -> None:
    """It works only until TensorFlow's first operation. After that, `warn_of_other_threads` tells the user."""
    try:
        if count not in (None, tensorflow_threads()):
            tf.config.threading.set_intra_op_parallelism_threads(count)
    except RuntimeError:
        return


def warn_of_other_threads(count: int | None) -> None:
    if count not in (None, tensorflow_threads()):
        warnings.warn(
            f"The agent has tensorflow_threads={count}, but TensorFlow has already started with "
            f"{tensorflow_threads()}, so the weights will not repeat exactly. To repeat them, set "
            f"TF_NUM_INTRAOP_THREADS={count} before starting Python.",
            BtprepWarning,
            stacklevel=3,
        )
