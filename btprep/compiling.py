"""Compiled functions that are cheap to call and that Ctrl-C can interrupt while they compile."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import tensorflow as tf

from btprep.graphs import Nest

POLL_SECONDS = 0.1  # on Windows, a wait without a timeout cannot be interrupted


class Compiled:
    """A pure function of nests of arrays, compiled once for each set of shapes. A call releases the GIL.

    XLA ignores Ctrl-C while it compiles, so the first call for a shape runs on a daemon thread. An interrupt abandons
    that thread, which is harmless only because the function changes nothing.
    """

    def __init__(self, function: Callable[..., Nest], *, xla: bool) -> None:
        self._function, self._xla = function, xla
        self._ready: dict[tuple, Callable[..., Nest]] = {}

    def __call__(self, *args: Nest) -> Nest:
        arrays = [x if isinstance(x, tf.Tensor) else tf.constant(x) for x in tf.nest.flatten(args)]
        shapes = tuple(tuple(x.shape) for x in arrays)
        if shapes in self._ready:
            return self._ready[shapes](*arrays)

        def compile_and_run() -> Nest:
            flat = tf.function(
                lambda *xs: self._function(*tf.nest.pack_sequence_as(args, xs)), jit_compile=self._xla, autograph=False
            ).get_concrete_function(*arrays)
            result = flat(*arrays)
            self._ready[shapes] = flat
            return result

        return _on_daemon_thread(compile_and_run)


def to_tensors(nest: Nest) -> Nest:
    return tf.nest.map_structure(tf.constant, nest)


def to_numpy(nest: Nest) -> Nest:
    return tf.nest.map_structure(lambda x: x.numpy(), nest)


def _on_daemon_thread(work: Callable[[], Any]) -> Any:
    outcome: Future = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, name="btprep-compile", daemon=True)
    thread.start()
    while not outcome.done():
        wait([outcome], timeout=POLL_SECONDS)
    thread.join()
    return outcome.result()
