"""Compiled functions: cheap to call, shared between equal graphs, and open to Ctrl-C while they compile."""

import functools
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime import internals
from btprep._runtime.code_cache import cached, named_by_digest
from btprep._runtime.devices import has_gpu, tensorflow_threads
from btprep._runtime.graphs import Nest
from btprep._runtime.interrupts import on_daemon_thread
from btprep._runtime.packing import Packing
from btprep.errors import RunError
from btprep.timers import timer

CPU = "/CPU:0"
GRAPHS_KEPT = 96

Item = TypeVar("Item")

_forked = False  # whether this process was forked after TensorFlow had started


class NamedGraph:
    """A concrete function's graph, under a digest of its content. TensorFlow can run it while this object lives."""

    def __init__(self, concrete: Any) -> None:
        functions = named_by_digest(concrete, f"threads{tensorflow_threads()}")  # XLA divides work among the threads
        *_, self.name = functions
        for name, definition in functions.items():
            weakref.finalize(self, internals.add_function(name, definition)).atexit = False
        _shared(self.name)["graph"] = self  # so that the next agent of the same design finds it compiled


class Traced(NamedTuple):
    """A graph, with the tensors and variables' handles that it takes after its arguments."""

    function: NamedGraph
    source: Any  # the concrete function, which keeps alive any Python that the graph calls
    captures: list[tf.Tensor]
    outputs: int

    def __call__(self, arrays: list[tf.Tensor], weights: "Snapshot | None", on_cpu: bool) -> list[tf.Tensor]:
        """Run the graph. A GPU is slow at loops over single bars, so with `on_cpu` its variables are copied there."""
        if not (on_cpu and has_gpu()):
            captures = weights.in_place_of(self.captures) if weights else self.captures
            return internals.call_function(self.function.name, [*arrays, *captures], self.outputs)
        weights = weights or Snapshot(self.source.variables)
        with tf.device(CPU):
            return self(arrays, weights, on_cpu=False)


class Snapshot:
    """Copies of some variables as they are now. A `Compiled` function that is given them runs on them, on the CPU."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        refuse_if_forked()
        self._originals = list(variables)  # kept, so that no other handle can take one's id
        with tf.device(CPU):
            self._copies = {id(x.handle): tf.Variable(x.read_value(), trainable=False) for x in self._originals}

    def in_place_of(self, captures: list[tf.Tensor]) -> list[tf.Tensor]:
        """Return what a function captured, with the copies' handles in place of the originals'."""
        return [self._copies[id(x)].handle if id(x) in self._copies else x for x in captures]


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool, key: Hashable = None) -> None:
        """Without `xla`, it is a plain graph, which may call functions that XLA compiles.

        Functions with the same `key` share their traces, so the key must hold everything that the graph depends on.
        """
        self._function, self._xla = function, xla
        self._ready: dict[tuple, Any] = {} if key is None else _shared(key)

    def __call__(self, *args: Nest, weights: Snapshot | None = None) -> Nest:
        refuse_if_forked()
        given, on_cpu = tf.nest.flatten(args), weights is not None
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in given]
        shapes = [(x if type(x) is np.ndarray else y).shape for x, y in zip(given, arrays, strict=True)]  # for speed
        layout = tuple((x.dtype, *shape) for x, shape in zip(arrays, shapes, strict=True))

        def on_leaves(*leaves: tf.Tensor) -> Nest:
            return self._function(*tf.nest.pack_sequence_as(args, leaves))

        if traced := self._ready.get(layout):
            results = iter(traced(arrays, weights, on_cpu))
        else:
            traced, first = self._first_run(on_leaves, arrays, weights, on_cpu)
            self._ready[layout], results = traced, iter(first)
        return tf.nest.map_structure(lambda x: None if x is None else next(results), traced.source.structured_outputs)

    @timer("compiling")
    def _first_run(
        self, function: Callable[..., Nest], arrays: list[tf.Tensor], weights: Snapshot | None, on_cpu: bool
    ) -> tuple[Traced, list[tf.Tensor]]:
        """Trace a function, and run it for the first time, which compiles it."""

        def work() -> tuple[Traced, list[tf.Tensor]]:
            concrete = tf.function(function, jit_compile=self._xla, autograph=False).get_concrete_function(*arrays)
            outputs = sum(x is not None for x in tf.nest.flatten(concrete.structured_outputs))
            traced = Traced(NamedGraph(concrete), concrete, concrete.captured_inputs, outputs)
            with cached(traced.function.name):
                return traced, traced(arrays, weights, on_cpu)

        return on_daemon_thread(work, "btprep-compile")


class Packed(Compiled):
    """A compiled function from NumPy arrays to NumPy arrays, which cross as one vector each way. It runs on the CPU."""

    def __call__(self, *args: Nest, weights: Snapshot | None = None) -> Nest:
        refuse_if_forked()
        layout = tuple((x.dtype.char, x.shape) for x in optree.tree_leaves(args))
        if ready := self._ready.get(layout):
            arguments, traced, results = ready
            return results.unpack(np.asarray(traced([tf.constant(arguments.pack(args))], weights, on_cpu=True)[0]))
        arguments, found = Packing(args), []

        def on_vector(vector: tf.Tensor) -> tf.Tensor:
            result = self._function(*arguments.unpack(vector))
            found.append(Packing(result))
            return found[-1].pack(result)

        traced, (vector,) = self._first_run(on_vector, [tf.constant(arguments.pack(args))], weights, on_cpu=True)
        self._ready[layout] = arguments, traced, found[-1]
        return found[-1].unpack(np.asarray(vector))


@functools.lru_cache(maxsize=GRAPHS_KEPT)
def _shared(key: Hashable) -> dict:
    """Return the dict in which compiled graphs are kept under this key, for as long as it is among the recent."""
    return {}


def scan_chunks(step: Callable[..., Nest], carry: Nest, chunks: Iterable[tuple], rows: int) -> tuple[Nest, Nest]:
    """Call `step(carry, *chunk) -> (carry, ys)` on each chunk. Return the last carry, and the first `rows` of ys."""
    wholes, filled = list[np.ndarray](), 0
    for chunk in chunks:
        carry, ys = step(carry, *chunk)
        parts, structure = optree.tree_flatten(ys)
        wholes = wholes or [np.empty((rows, *x.shape[1:]), x.dtype) for x in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[filled : filled + len(part)] = part[: rows - filled]
        filled += len(parts[0]) if parts else 0
    return carry, structure.unflatten(wholes)


def one_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield each item while another thread makes the next. The first is made on this one, as it may have to compile."""
    with ThreadPoolExecutor(1, "btprep-ahead") as pool:
        item = next(items, None)
        while item is not None:
            following = pool.submit(next, items, None)
            yield item
            item = following.result()


def to_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(tf.constant, nest)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x.numpy(), nest)


def refuse_if_forked() -> None:
    """Raise a RunError if TensorFlow's threads stayed behind in a parent process, so that any call could hang."""
    if _forked:
        raise RunError(
            "This process was forked after TensorFlow had started, so it would hang. Start processes with spawn, as "
            'in multiprocessing.get_context("spawn").Pool(), or use btprep.sweep.'
        )


def _after_fork() -> None:
    global _forked
    _forked = internals.tensorflow_has_started()


if hasattr(os, "register_at_fork"):  # Windows cannot fork
    os.register_at_fork(after_in_child=_after_fork)
