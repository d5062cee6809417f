"""Compiled functions that are cheap to call and that Ctrl-C can interrupt while they compile."""

import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from btprep.graphs import Nest
from btprep.sharing import shared
from btprep.timers import timer
from btprep.waiting import on_daemon_thread

Layout = tuple[tuple[str, tuple[int, ...]], ...]  # the type and shape of each array


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool, xla_inside: bool = False) -> None:
        """`xla_inside` is for a plain graph that calls functions which XLA compiles."""
        self._function, self._xla, self._xla_inside = function, xla, xla_inside
        self._ready: dict[tuple, Any] = {}

    def __call__(self, *args: Nest) -> Nest:
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in tf.nest.flatten(args)]
        layout = tuple((x.dtype, *x.shape) for x in arrays)
        if ready := self._ready.get(layout):
            # A plain call checks each argument against the layout again, which takes longer than a small graph runs.
            return ready._call_flat(arrays, ready.captured_inputs)

        def compile_and_run() -> Nest:
            flat = tf.function(
                lambda *xs: self._function(*tf.nest.pack_sequence_as(args, xs)), jit_compile=self._xla, autograph=False
            ).get_concrete_function(*arrays)
            flat = shared(flat) if self._xla or self._xla_inside else flat
            result = flat(*arrays)
            self._ready[layout] = flat
            return result

        with timer("compiling"):
            return on_daemon_thread(compile_and_run, "btprep-compile")


class Packed:
    """A `Compiled` function from NumPy arrays to NumPy arrays, for one that takes or gives dozens.

    Each array that crosses into TensorFlow or back holds the GIL for up to a tenth of a millisecond, so all
    those of one type cross as one.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool) -> None:
        self._function, self._xla = function, xla
        self._ready: dict[Layout, Callable[[list[np.ndarray]], Nest]] = {}

    def __call__(self, *args: Nest) -> Nest:
        arrays = tf.nest.flatten(args)
        layout = tuple((x.dtype.char, x.shape) for x in arrays)
        if layout not in self._ready:
            self._ready[layout] = self._prepare(tf.nest.map_structure(lambda _: 0, args), layout)
        return self._ready[layout](arrays)

    def _prepare(self, structure: Nest, layout: Layout) -> Callable[[list[np.ndarray]], Nest]:
        traced: dict[str, Any] = {}

        def on_packs(packs: list[tf.Tensor]) -> list[tf.Tensor]:
            result = self._function(*tf.nest.pack_sequence_as(structure, _unpack(tf, packs, layout)))
            tensors = tf.nest.flatten(result)
            traced["structure"] = tf.nest.map_structure(lambda _: 0, result)
            traced["layout"] = tuple((np.dtype(x.dtype.as_numpy_dtype).char, tuple(x.shape)) for x in tensors)
            return _pack(tf, tensors, traced["layout"])

        compiled = Compiled(on_packs, xla=self._xla)

        def call(arrays: list[np.ndarray]) -> Nest:
            packs = [x.numpy() for x in compiled(_pack(np, arrays, layout))]
            return tf.nest.pack_sequence_as(traced["structure"], _unpack(np, packs, traced["layout"]))

        return call


def _pack(xp: ModuleType, arrays: list[Any], layout: Layout) -> list[Any]:
    by_type: dict[str, list[Any]] = {}
    for array, (kind, _) in zip(arrays, layout, strict=True):
        by_type.setdefault(kind, []).append(xp.reshape(array, [-1]))
    return [xp.concat(group, axis=0) for group in by_type.values()]


def _unpack(xp: ModuleType, packs: list[Any], layout: Layout) -> list[Any]:
    taken = dict.fromkeys((kind for kind, _ in layout), 0)
    by_type, arrays = dict(zip(taken, packs, strict=True)), []
    for kind, shape in layout:
        start, taken[kind] = taken[kind], taken[kind] + math.prod(shape)
        arrays.append(xp.reshape(by_type[kind][start : taken[kind]], shape))
    return arrays


def tensorflow_threads() -> int:
    """The threads that TensorFlow has for one operation. Their number changes the order of its sums."""
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or int(os.getenv("TF_NUM_INTRAOP_THREADS") or 0)
    return chosen or (len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else psutil.cpu_count())


def cores() -> int:
    """How many compiled calls can usefully run at once. A GPU takes them one at a time."""
    return 1 if tf.config.get_visible_devices("GPU") else tensorflow_threads()


def to_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(tf.constant, nest)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x.numpy(), nest)
