"""Traced graphs that are named after what they compute, and so are compiled once, in this process or an earlier one.

XLA knows a function by its name, and TensorFlow gives a new name at each trace. A `Recipe` lets the trace be kept too.
"""

import functools
import hashlib
import pickle
import weakref
import zoneinfo
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from btprep._runtime import internals, xla
from btprep._runtime.files import replacing
from btprep._runtime.graphs import Nest
from btprep.errors import RunError

GRAPHS_KEPT = 64
LABELS = "_class", "_gradient_op_type", "_user_specified_name"  # attributes that hold names and change no value

_recent: deque["Registered"] = deque(maxlen=GRAPHS_KEPT)  # so that the next agent of the same design finds them ready
_by_recipe: "weakref.WeakValueDictionary[str, Registered]" = weakref.WeakValueDictionary()


class Recipe(NamedTuple):
    """Stands for a function without tracing it: with btprep's own code, `facts` settle all that it computes."""

    facts: tuple  # whose repr is the same in every process
    variables: Sequence[tf.Variable] = ()  # all that it may read

    def plus(self, *facts: object) -> "Recipe":
        return self._replace(facts=(*self.facts, *facts))


class Graph(NamedTuple):
    """A traced function as plain data."""

    functions: dict[str, bytes]  # FunctionDefs by name, each after those that it calls
    results: Nest  # True in place of each tensor
    note: Any = None  # whatever else the trace found out
    reads: Sequence[int] = ()  # the recipe's variables that it captured, in order


class Registered:
    """A graph that TensorFlow can run for as long as this object lives."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.name = graph, next(reversed(graph.functions))
        self._count = tf.nest.flatten(graph.results).count(True)
        for name, definition in graph.functions.items():
            weakref.finalize(self, internals.add_function(name, definition)).atexit = False
        _recent.append(self)

    def __call__(self, tensors: Sequence[tf.Tensor]) -> Nest:
        """Run it on its arguments, followed by what it captured."""
        results = iter(internals.call_function(self.name, tensors, self._count))
        return tf.nest.map_structure(lambda is_tensor: is_tensor and next(results), self.graph.results)


class Traced(NamedTuple):
    """A graph, and the tensors and variables' handles that it takes after its arguments."""

    function: Registered
    captures: list[tf.Tensor]
    source: Any = None  # the concrete function, which keeps alive any Python that the graph calls


def trace(make: Callable[[], tuple[Any, Any]], recipe: Recipe | None, salt: str) -> Traced:
    """The graph of the concrete function that `make` gives, with a note. If it was kept, `make` is not called.

    Equal graphs get the same name only if they have the same `salt`.
    """
    key, handles = "", []
    if recipe:
        key = hashlib.sha256(repr((recipe.facts, salt, _own_code())).encode()).hexdigest()
        handles = [variable.handle for variable in recipe.variables]
        if kept := _by_recipe.get(key) or _read(key):
            _by_recipe[key] = kept
            return Traced(kept, [handles[at] for at in kept.graph.reads])

    concrete, note = make()
    library = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
    functions: dict[str, bytes] = {}
    _add_renamed(concrete.function_def, library, salt, functions)
    results = tf.nest.map_structure(lambda x: None if x is None else True, concrete.structured_outputs)
    places = {id(handle): at for at, handle in enumerate(handles)}
    reads = [places.get(id(x), -1) for x in concrete.captured_inputs]
    function = Registered(Graph(functions, results, note, reads))
    if recipe and -1 not in reads:
        _by_recipe[key] = function
        _write(key, function.graph)
    return Traced(function, concrete.captured_inputs, concrete)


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
    signature.name = "btprep_" + hashlib.sha256(function.SerializeToString(deterministic=True)).hexdigest()[:32]
    functions.setdefault(signature.name, function.SerializeToString(deterministic=True))
    return signature.name


@functools.cache
def _own_code() -> tuple:
    """What changes when btprep or Keras is upgraded or edited, or the time zones that a graph may hold."""
    zones = [Path(folder, "tzdata.zi") for folder in zoneinfo.TZPATH]
    zones += [Path(spec.origin) for spec in [find_spec("tzdata")] if spec and spec.origin]
    files = [*sorted(Path(__file__).parents[1].rglob("*.py")), *filter(Path.exists, zones)]
    return keras.__version__, [(str(x), (status := x.stat()).st_mtime_ns, status.st_size) for x in files]


def _file(key: str) -> Path | None:
    return (folder := xla.cache_folder()) and folder / f"{xla.PREFIX}_{key}.graph"


def _write(key: str, graph: Graph) -> None:
    """A digest comes first, by which damage shows. Only this user can write to the folder, so pickle is safe there."""
    if file := _file(key):
        content = pickle.dumps(graph)
        with suppress(RunError), replacing(file) as draft:
            draft.write_bytes(hashlib.sha256(content).digest() + content)


def _read(key: str) -> Registered | None:
    if file := _file(key):
        with suppress(OSError):
            whole, size = file.read_bytes(), hashlib.sha256().digest_size
            if hashlib.sha256(whole[size:]).digest() == whole[:size]:
                return Registered(pickle.loads(whole[size:]))
    return None
