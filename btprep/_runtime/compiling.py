"""Compiled functions: cheap to call, shared between equal graphs, and open to Ctrl-C while they compile."""

import functools
import os
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import optree
import tensorflow as tf

from btprep._runtime import xla as xla_cache
from btprep._runtime.graphs import Nest
from btprep._runtime.interrupts import on_daemon_thread
from btprep._runtime.limits import visible_cores
from btprep._runtime.packing import Packing
from btprep._runtime.tracing import Recipe, Traced, trace
from btprep.errors import BtprepWarning
from btprep.timers import timer

# What XLA raises for an entry of its cache that is cut short, or that another process has just pruned.
BAD_ENTRY = tf.errors.OutOfRangeError, tf.errors.DataLossError, tf.errors.NotFoundError

_prune_once = functools.cache(xla_cache.prune)


class Snapshot:
    """Copies of some variables as they are now, on which a `Compiled` function can run in their place."""

    def __init__(self, variables: Iterable[tf.Variable]) -> None:
        self._originals = list(variables)  # kept, so that no other handle can take one's id
        self._copies = {id(x.handle): tf.Variable(x.read_value(), trainable=False) for x in self._originals}
        self._captures: dict[Any, list[tf.Tensor]] = {}

    def captures(self, traced: Traced) -> list[tf.Tensor]:
        """What a function captured, with the copies in place of the originals."""
        if traced.function not in self._captures:
            copies = self._copies
            self._captures[traced.function] = [copies[id(x)].handle if id(x) in copies else x for x in traced.captures]
        return self._captures[traced.function]


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool, recipe: Recipe | None = None) -> None:
        """Without `xla`, it is a plain graph, which may call functions that XLA compiles."""
        self._function, self._xla, self._recipe = function, xla, recipe
        self._ready: dict[tuple, Traced] = {}

    def __call__(self, *args: Nest, weights: Snapshot | None = None) -> Nest:
        given = tf.nest.flatten(args)
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in given]
        # A tensor is slow to tell its shape.
        layout = tuple(
            (y.dtype, *(x if type(x) is np.ndarray else y).shape) for x, y in zip(given, arrays, strict=True)
        )
        if ready := self._ready.get(layout):
            return _run(ready, arrays, weights)

        def concrete() -> tuple[Any, None]:
            return _concrete(lambda *xs: self._function(*tf.nest.pack_sequence_as(args, xs)), arrays, self._xla), None

        self._ready[layout], result = _first_run(concrete, self._recipe, (self._xla, layout), arrays, weights)
        return result


class Packed:
    """A compiled function from NumPy arrays to NumPy arrays, for one that takes or gives dozens."""

    def __init__(self, function: Callable[..., Nest], *, xla: bool, recipe: Recipe | None = None) -> None:
        self._function, self._xla, self._recipe = function, xla, recipe
        self._ready: dict[tuple, tuple[Packing, Traced]] = {}

    def __call__(self, *args: Nest) -> Nest:
        layout = tuple((x.dtype.char, x.shape) for x in optree.tree_leaves(args))
        arguments, traced = self._ready.get(layout) or (Packing(args), None)
        vector = [tf.constant(arguments.pack(args))]
        if traced:
            result = _run(traced, vector, None)
        else:
            concrete = functools.partial(self._concrete, arguments, vector)
            traced, result = _first_run(concrete, self._recipe, (self._xla, layout), vector, None)
            self._ready[layout] = arguments, traced
        return traced.function.graph.note.unpack(np.asarray(result))

    def _concrete(self, arguments: Packing, example: list[tf.Tensor]) -> tuple[Any, Packing]:
        """The function from one vector to another, and the packing of its results."""
        found = []

        def on_vector(vector: tf.Tensor) -> tf.Tensor:
            result = self._function(*arguments.unpack(vector))
            found.append(Packing(result))
            return found[-1].pack(result)

        return _concrete(on_vector, example, self._xla), found[-1]


def _concrete(function: Callable[..., Nest], arrays: list[tf.Tensor], xla: bool) -> Any:
    return tf.function(function, jit_compile=xla, autograph=False).get_concrete_function(*arrays)


def _run(traced: Traced, arrays: list[tf.Tensor], weights: Snapshot | None) -> Nest:
    return traced.function([*arrays, *(weights.captures(traced) if weights else traced.captures)])


@timer("compiling")
def _first_run(
    concrete: Callable[[], tuple[Any, Any]],
    recipe: Recipe | None,
    facts: tuple,
    arrays: list[tf.Tensor],
    weights: Snapshot | None,
) -> tuple[Traced, Nest]:
    def attempt(salt: str) -> tuple[Traced, Nest]:
        traced = trace(concrete, recipe and recipe.plus(*facts), salt)
        return traced, _run(traced, arrays, weights)

    def work() -> tuple[Traced, Nest]:
        _prune_once()
        salt = f"threads{tensorflow_threads()}"  # XLA divides work among them as it compiles
        try:
            return attempt(salt)
        except BAD_ENTRY:
            xla_cache.prune(0)  # the error does not say which
            return attempt(f"{salt}again")  # XLA remembers the failure by the graph's name

    return on_daemon_thread(work, "btprep-compile")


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
