"""Compiled functions: cheap to call, shared between equal graphs, and open to Ctrl-C while they compile."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime.code_cache import cached
from btprep._runtime.forks import refuse_if_forked
from btprep._runtime.graphs import Nest
from btprep._runtime.interrupts import on_daemon_thread
from btprep._runtime.limits import visible_cores
from btprep._runtime.packing import Packing
from btprep._runtime.tracing import NamedGraph
from btprep.errors import BtprepWarning
from btprep.timers import timer

CPU = "/CPU:0"

Item = TypeVar("Item")


class Traced(NamedTuple):
    """A graph, and the tensors and variables' handles that it takes after its arguments."""

    function: NamedGraph
    captures: list[tf.Tensor]
    source: Any  # the concrete function, which keeps alive any Python that the graph calls


class Snapshot:
    """Copies of some variables as they are now. A `Compiled` function that is given them runs on them, on the CPU."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        refuse_if_forked()
        self._originals = list(variables)  # kept, so that no other handle can take one's id
        with tf.device(CPU):
            self._copies = {id(x.handle): tf.Variable(x.read_value(), trainable=False) for x in self._originals}
        self._captures: dict[NamedGraph, list[tf.Tensor]] = {}

    def captures(self, traced: Traced) -> list[tf.Tensor]:
        """Return what a function captured, with the copies in place of the originals."""
        if traced.function not in self._captures:
            copies = self._copies
            self._captures[traced.function] = [copies[id(x)].handle if id(x) in copies else x for x in traced.captures]
        return self._captures[traced.function]


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool) -> None:
        """Without `xla`, it is a plain graph, which may call functions that XLA compiles."""
        self._function, self._xla = function, xla
        self._ready: dict[tuple, Traced] = {}

    def __call__(self, *args: Nest, weights: Snapshot | None = None) -> Nest:
        refuse_if_forked()
        given = tf.nest.flatten(args)
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in given]
        # A tensor is slow to tell its shape.
        layout = tuple(
            (y.dtype, *(x if type(x) is np.ndarray else y).shape) for x, y in zip(given, arrays, strict=True)
        )
        if ready := self._ready.get(layout):
            return _run(ready, arrays, weights)

        def on_leaves(*leaves: tf.Tensor) -> Nest:
            return self._function(*tf.nest.pack_sequence_as(args, leaves))

        self._ready[layout], result = _first_run(on_leaves, arrays, self._xla, functools.partial(_run, weights=weights))
        return result


class Packed:
    """A compiled function from NumPy arrays to NumPy arrays, for one that takes or gives dozens. It runs on the CPU."""

    def __init__(self, function: Callable[..., Nest], *, xla: bool) -> None:
        self._function, self._xla = function, xla
        self._ready: dict[tuple, tuple[Packing, Traced, Packing]] = {}

    def __call__(self, *args: Nest) -> Nest:
        refuse_if_forked()
        layout = tuple((x.dtype.char, x.shape) for x in optree.tree_leaves(args))
        if ready := self._ready.get(layout):
            arguments, traced, results = ready
            return results.unpack(np.asarray(_run_on_cpu(traced, [tf.constant(arguments.pack(args))])))
        arguments, found = Packing(args), []

        def on_vector(vector: tf.Tensor) -> tf.Tensor:
            result = self._function(*arguments.unpack(vector))
            found.append(Packing(result))
            return found[-1].pack(result)

        traced, vector = _first_run(on_vector, [tf.constant(arguments.pack(args))], self._xla, _run_on_cpu)
        self._ready[layout] = arguments, traced, found[-1]
        return found[-1].unpack(np.asarray(vector))


def _run(traced: Traced, arrays: list[tf.Tensor], weights: Snapshot | None) -> Nest:
    return _run_on_cpu(traced, arrays, weights) if weights else traced.function([*arrays, *traced.captures])


def _run_on_cpu(traced: Traced, arrays: list[tf.Tensor], weights: Snapshot | None = None) -> Nest:
    """Run a loop over single bars in float64, at which a GPU is slow. Variables on a GPU are copied for the call."""
    if not has_gpu():
        return traced.function([*arrays, *(weights.captures(traced) if weights else traced.captures)])
    weights = weights or Snapshot(traced.source.variables)
    with tf.device(CPU):
        return traced.function([*arrays, *weights.captures(traced)])


@timer("compiling")
def _first_run(
    function: Callable[..., Nest], arrays: list[tf.Tensor], xla: bool, run: Callable[..., Nest]
) -> tuple[Traced, Nest]:
    """Trace a function, and `run` it for the first time, which compiles it."""

    def work() -> tuple[Traced, Nest]:
        concrete = tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*arrays)
        graph = NamedGraph(concrete, f"threads{tensorflow_threads()}")  # XLA divides work among them as it compiles
        traced = Traced(graph, concrete.captured_inputs, concrete)
        with cached(graph.name):
            return traced, run(traced, arrays)

    return on_daemon_thread(work, "btprep-compile")


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield each item while another thread makes the next. The first is made on this one, as it may have to compile."""
    with ThreadPoolExecutor(1, "btprep-ahead") as pool:
        item = next(items, None)
        while item is not None:
            following = pool.submit(next, items, None)
            yield item
            item = following.result()


@functools.cache
def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def tensorflow_threads() -> int:
    """The threads that TensorFlow has for one operation. Their number changes the order of its sums."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or visible_cores()


def cores() -> int:
    """How many compiled calls can usefully run at once. A GPU takes them one at a time."""
    return 1 if has_gpu() else tensorflow_threads()


def to_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(tf.constant, nest)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x.numpy(), nest)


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
